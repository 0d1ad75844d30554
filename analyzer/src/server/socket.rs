//! A client's socket, which can be left unwatched between its requests.
//!
//! To wake for each push costs as much as to read it, and finds the processor's caches cold. So
//! the runtime watches a socket only while a request waits for it. One that is set aside is looked
//! at on each tick, together with all the others.

use foldhash::HashMap;
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use std::io::{self, IoSlice, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::task::coop;

/// A twentieth of the time between an agent's pushes.
const TICK: Duration = Duration::from_millis(250);
/// The most sockets that one tick looks at, which is four times the largest fleet. The kernel gives
/// any others first at the next.
const MAX_WOKEN: usize = 1 << 16;

/// The sockets that are set aside.
pub struct Ticker {
    /// Level-triggered, so that bytes which came at any time show at the next tick.
    epoll: OwnedFd,
    /// Each has its task's waker, once that has tried to read.
    aside: Mutex<HashMap<RawFd, Option<Waker>>>,
}

impl Ticker {
    pub fn new() -> io::Result<Arc<Ticker>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Arc::new(Ticker { epoll, aside: Mutex::default() }))
    }

    fn aside(&self) -> MutexGuard<'_, HashMap<RawFd, Option<Waker>>> {
        self.aside.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads nothing from a socket until a tick finds bytes on it. `fd` is of a living [`Socket`].
    pub fn set_aside(&self, fd: RawFd) {
        self.aside().insert(fd, None);
    }

    /// Ticks for ever.
    pub async fn run(&self) {
        let mut events = Vec::with_capacity(MAX_WOKEN);
        loop {
            tokio::time::sleep(TICK).await;
            self.tick(&mut events);
        }
    }

    fn tick(&self, events: &mut Vec<epoll::Event>) {
        // It fails only if a signal interrupts it, and the next tick then finds the same sockets.
        let _ = epoll::wait(&self.epoll, spare_capacity(events), Some(&Timespec::default()));
        let mut aside = self.aside();
        let readable = events.drain(..).map(|event| event.data.u64() as RawFd);
        readable.filter_map(|fd| aside.remove(&fd).flatten()).for_each(Waker::wake);
    }
}

pub struct Socket {
    /// It comes first, to be dropped before `stream` closes.
    watch: Option<AsyncFd<RawFd>>,
    stream: TcpStream,
    ticker: Arc<Ticker>,
}

impl Socket {
    pub fn new(stream: tokio::net::TcpStream, ticker: Arc<Ticker>) -> io::Result<Socket> {
        let stream = stream.into_std()?;
        let data = epoll::EventData::new_u64(stream.as_raw_fd() as u64);
        epoll::add(&ticker.epoll, &stream, data, epoll::EventFlags::IN)?;
        Ok(Socket { watch: None, stream, ticker })
    }

    /// Tries `call`, and has the runtime watch the socket only if that would block.
    fn poll_call<T>(
        &mut self,
        context: &mut Context,
        interest: Interest,
        mut call: impl FnMut(&TcpStream) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        // A client that always has more to send must leave the others their turns.
        let turn = ready!(coop::poll_proceed(context));
        loop {
            match call(&self.stream) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => {
                    turn.made_progress();
                    return Poll::Ready(outcome);
                }
            }
            let watch = match &self.watch {
                Some(watch) => watch,
                // SAFETY: `stream` is never replaced, and is closed after `watch` is dropped.
                None => self.watch.insert(unsafe { AsyncFd::register(self.stream.as_raw_fd()) }?),
            };
            let readiness = match interest {
                Interest::READABLE => watch.poll_read_ready(context),
                _ => watch.poll_write_ready(context),
            };
            ready!(readiness)?.clear_ready();
        }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // The next connection may be given the same number.
        self.ticker.aside().remove(&self.stream.as_raw_fd());
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if let Some(waker) = this.ticker.aside().get_mut(&this.stream.as_raw_fd()) {
            *waker = Some(context.waker().clone());
            this.watch = None;
            return Poll::Pending;
        }
        this.poll_call(context, Interest::READABLE, |stream| {
            // SAFETY: the kernel only writes bytes there, so none that was initialised stops being so.
            let room = unsafe { buffer.unfilled_mut() };
            let (_, count) = rustix::net::recv(stream, room, rustix::net::RecvFlags::empty())?;
            // SAFETY: it has just written that many.
            unsafe { buffer.assume_init(count) };
            buffer.advance(count);
            Ok(())
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let write = |mut stream: &TcpStream| stream.write_vectored(parts);
        self.get_mut().poll_call(context, Interest::WRITABLE, write)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.stream.shutdown(Shutdown::Write))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio::task::{spawn_blocking, yield_now};

    async fn pair(ticker: &Arc<Ticker>) -> (Socket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (Socket::new(listener.accept().await.unwrap().0, ticker.clone()).unwrap(), client)
    }

    #[tokio::test]
    async fn a_socket_that_is_set_aside_is_read_at_a_tick_even_if_an_earlier_one_saw_its_bytes() {
        let (ticker, mut events) = (Ticker::new().unwrap(), Vec::with_capacity(4));
        let (mut socket, mut client) = pair(&ticker).await;
        client.write_all(b"ab").unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), b'a');
        ticker.tick(&mut events);
        ticker.set_aside(socket.as_raw_fd());
        let reading = tokio::spawn(async move { socket.read_u8().await.unwrap() });
        yield_now().await;
        assert!(!reading.is_finished());
        ticker.tick(&mut events);
        assert_eq!(reading.await.unwrap(), b'b');
    }

    #[tokio::test]
    async fn a_socket_that_closes_while_set_aside_leaves_nothing_for_the_next_of_its_number() {
        let ticker = Ticker::new().unwrap();
        let (socket, _client) = pair(&ticker).await;
        ticker.set_aside(socket.as_raw_fd());
        drop(socket);
        assert!(ticker.aside().is_empty());
    }

    #[tokio::test]
    async fn more_than_the_kernel_buffers_passes_whole_in_both_directions() {
        let (mut socket, mut client) = pair(&Ticker::new().unwrap()).await;
        let sent = Vec::from_iter((0..8_u32 << 20).flat_map(u32::to_le_bytes));
        let echo = spawn_blocking(move || {
            let mut heard = Vec::new();
            client.read_to_end(&mut heard).and_then(|_| client.write_all(&heard))
        });
        socket.write_all(&sent).await.unwrap();
        socket.shutdown().await.unwrap();
        let mut heard = Vec::new();
        socket.read_to_end(&mut heard).await.unwrap();
        echo.await.unwrap().unwrap();
        assert!(heard == sent);
    }
}
