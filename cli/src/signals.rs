use tokio::signal::unix::{Signal, SignalKind, signal};

/// The requests to stop: Ctrl-C, SIGTERM, and the SIGUSR1 that Slurm can send before a time limit.
pub struct Stop([Signal; 3]);

impl Stop {
    /// From here on, these signals no longer end the process.
    pub fn listen() -> std::io::Result<Stop> {
        Ok(Stop([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::user_defined1())?,
        ]))
    }

    /// The number of the next one.
    pub async fn requested(&mut self) -> u8 {
        let [interrupt, terminate, time_limit] = &mut self.0;
        let number = tokio::select! {
            _ = interrupt.recv() => libc::SIGINT,
            _ = terminate.recv() => libc::SIGTERM,
            _ = time_limit.recv() => libc::SIGUSR1,
        };
        number as u8
    }

    /// Slurm may send SIGTERM twice, so only a person's Ctrl-C means "now".
    pub async fn insisted(&mut self) {
        self.0[0].recv().await;
    }
}
