use std::task::Poll;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The requests to stop: Ctrl-C, SIGTERM, the SIGUSR1 that Slurm can send before a time limit, and a hang-up.
pub struct Stop(Vec<(i32, Signal)>);

impl Stop {
    /// From here on, these signals no longer end the process.
    pub fn listen() -> std::io::Result<Stop> {
        // SAFETY: ignoring a signal installs no code. Under `nohup` it is ignored already, and must stay so.
        let is_under_nohup = unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
        let numbers =
            [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1].into_iter().chain((!is_under_nohup).then_some(libc::SIGHUP));
        numbers.map(|number| Ok((number, signal(SignalKind::from_raw(number))?))).collect::<Result<_, _>>().map(Stop)
    }

    /// The number of the next one.
    pub async fn requested(&mut self) -> u8 {
        std::future::poll_fn(|context| {
            let arrived =
                self.0.iter_mut().find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, |number| Poll::Ready(number as u8))
        })
        .await
    }

    /// Slurm may send SIGTERM twice, so only a person's Ctrl-C means "now".
    pub async fn insisted(&mut self) {
        while i32::from(self.requested().await) != libc::SIGINT {}
    }
}
