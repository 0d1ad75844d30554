//! Makes the ring, and offers it to whichever agent is listening, now or later.

use laggard_ring::{DEFAULT_SOCKET, HELLO, SOCKET_VARIABLE, Writer};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};
use std::error::Error;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(2);

pub fn start() -> Result<&'static Writer, Box<dyn Error>> {
    let path = std::env::var_os(SOCKET_VARIABLE).unwrap_or(DEFAULT_SOCKET.into());
    let (address, socket) = (SocketAddrUnix::new(path)?, UnixDatagram::unbound()?);
    let ring: &Writer = Box::leak(Box::new(Writer::create()?));
    offer(&socket, &address, ring);
    let thread = std::thread::Builder::new().name("laggard".into());
    with_signals_blocked(|| {
        thread.spawn(move || {
            loop {
                std::thread::sleep(PERIOD);
                offer(&socket, &address, ring);
            }
        })
    })?;
    Ok(ring)
}

fn offer(socket: &UnixDatagram, address: &SocketAddrUnix, ring: &Writer) {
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
