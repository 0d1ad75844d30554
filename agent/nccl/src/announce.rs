//! Offers each ring to whichever agent is listening, now or later.

use crate::{LANES, say};
use laggard_ring::{DEFAULT_SOCKET, Gap, HELLO, Lane, SOCKET_VARIABLE, Writer};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};
use std::error::Error;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(2);

/// One GPU's ring, and the way to the agent.
pub struct Outlet {
    pub ring: Writer,
    pub lane: Lane,
    socket: UnixDatagram,
    address: SocketAddrUnix,
}

impl Outlet {
    /// Makes a ring and offers it. The first also starts the thread that repeats all offers.
    pub fn open(lane: Lane) -> Result<Self, Box<dyn Error>> {
        let path = std::env::var_os(SOCKET_VARIABLE).unwrap_or(DEFAULT_SOCKET.into());
        let (address, socket) = (SocketAddrUnix::new(path)?, UnixDatagram::unbound()?);
        let outlet = Outlet { ring: Writer::create()?, lane, socket, address };
        outlet.ring.set_lane(lane);
        offer(&outlet);
        if lane.number == 0 {
            let thread = std::thread::Builder::new().name("laggard".into());
            with_signals_blocked(|| thread.spawn(repeat_offers))?;
        }
        Ok(outlet)
    }
}

/// It also logs the first gap of each kind, which a callback must not stop to do.
fn repeat_offers() {
    let mut untold = Gap::ALL.to_vec();
    loop {
        std::thread::sleep(PERIOD);
        LANES.all().for_each(offer);
        for gap in untold.extract_if(.., |gap| LANES.all().any(|it| it.ring.gaps(*gap) > 0)) {
            say(&format!("cannot time some calls, which does the job no harm: {}", gap.explain()));
        }
    }
}

fn offer(Outlet { ring, socket, address, .. }: &Outlet) {
    // Unread descriptors count against a limit that the job's own data loaders need.
    let mut unread: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unread) };
    if unread > 0 {
        return;
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [ring.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    // An agent that is absent or busy gets the next offer.
    let _ = net::sendmsg_addr(socket, address, &[IoSlice::new(HELLO)], &mut control, flags);
}

/// A new thread inherits this mask, and so never takes a signal that is meant for the job.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `all` is filled before it is read, and `before` is only written.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}
