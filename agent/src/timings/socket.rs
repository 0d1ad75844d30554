//! A Unix datagram socket that tells who sent each datagram.

use crate::job::Sender;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

/// More than a sender's buffer holds by default.
pub const MAX_DATAGRAM_BYTES: usize = 1 << 20;

/// Removes the socket's file when dropped.
pub struct Bound(PathBuf);

impl Drop for Bound {
    fn drop(&mut self) {
        // The next start replaces a file that is left behind.
        let _ = fs::remove_file(&self.0);
    }
}

/// Whether some process receives at `path`.
pub fn is_served(path: &Path) -> bool {
    UnixDatagram::unbound().and_then(|socket| socket.connect(path)).is_ok()
}

/// Binds a socket that every user may write to, in place of one that a dead agent left.
pub fn bind(path: &Path) -> io::Result<(UnixDatagram, Bound)> {
    if let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty())
        && !folder.exists()
    {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    match fs::symlink_metadata(path) {
        Ok(_) if is_served(path) => return Err(io::Error::other("another agent is using it")),
        Ok(old) if old.file_type().is_socket() => fs::remove_file(path)?,
        Ok(_) => return Err(io::Error::other("something other than a socket is there")),
        Err(_) => {}
    }
    let socket = UnixDatagram::unbound()?;
    rustix::net::sockopt::set_socket_passcred(&socket, true)?;
    rustix::net::bind(&socket, &rustix::net::SocketAddrUnix::new(path)?)?;
    let bound = Bound(path.into());
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok((socket, bound))
}

pub struct Datagram {
    pub length: usize,
    pub truncated: bool,
    pub sender: Option<Sender>,
    pub file: Option<OwnedFd>,
}

/// Waits for a datagram. This uses libc, since rustix's credentials cannot hold the PID 0 of a
/// sender outside our PID namespace.
pub fn receive(socket: &UnixDatagram, buffer: &mut [u8]) -> io::Result<Datagram> {
    // Room for the credentials and two descriptors. The kernel closes any more.
    let mut control = [0_u64; 7];
    let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: a `msghdr` of zeros is valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    message.msg_control = control.as_mut_ptr().cast();
    message.msg_controllen = size_of_val(&control) as _;
    // SAFETY: `message` points to buffers of the stated lengths, which outlive the call.
    let length = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
    let length = usize::try_from(length).map_err(|_| io::Error::last_os_error())?;
    let truncated = message.msg_flags & libc::MSG_TRUNC != 0;
    let mut datagram = Datagram { length, truncated, sender: None, file: None };
    // SAFETY: the kernel has filled `control` with whole, aligned messages, which the CMSG
    // functions walk within its length. Each descriptor in them is new, and is taken once.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(&message);
        while let Some(header) = next.as_ref() {
            let body = libc::CMSG_DATA(next);
            let bytes = header.cmsg_len.saturating_sub(libc::CMSG_LEN(0) as _);
            if header.cmsg_type == libc::SCM_CREDENTIALS && bytes >= size_of::<libc::ucred>() {
                let from = body.cast::<libc::ucred>().read_unaligned();
                datagram.sender = Some(Sender { pid: from.pid as u32, uid: from.uid });
            } else if header.cmsg_type == libc::SCM_RIGHTS {
                for index in 0..bytes / size_of::<i32>() {
                    let descriptor = body.cast::<i32>().add(index).read_unaligned();
                    datagram.file = Some(OwnedFd::from_raw_fd(descriptor));
                }
            }
            next = libc::CMSG_NXTHDR(&message, next);
        }
    }
    Ok(datagram)
}
