//! A loopback link to the test's own coordinator that can go dead without a word.

use prefixlab_proto::Access;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::spawn;

pub struct Proxy {
    /// The coordinator's, with the proxy's address.
    pub access: Access,
    /// Odd while the link is cut. A connection works only in the period in which it was made.
    period: Arc<AtomicU64>,
}

impl Proxy {
    pub fn to(access: Access) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (target, period) = (access.address.clone(), Arc::new(AtomicU64::new(0)));
        let proxy = Proxy {
            access: Access { address: listener.local_addr().unwrap().to_string(), ..access },
            period: period.clone(),
        };
        spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else { continue };
                let born = period.load(SeqCst);
                for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                    let period = period.clone();
                    spawn(move || carry(from, to, || born % 2 == 0 && period.load(SeqCst) == born));
                }
            }
        });
        proxy
    }

    pub fn set_cut(&self, cut: bool) {
        self.period.fetch_add(u64::from((self.period.load(SeqCst) % 2 == 1) != cut), SeqCst);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_open: impl Fn() -> bool) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if is_open() && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    if is_open() {
        let _ = to.shutdown(Shutdown::Both);
    }
}
