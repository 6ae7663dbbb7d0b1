//! Where a connection stays until one of its calls passes the guard: few at once, briefly, and for few calls.

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf, copy, sink},
    net::{TcpListener, TcpStream},
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Sleep, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::server::Connected;
use tracing::debug;

use crate::net::HANDSHAKE;

/// Further connections wait in the kernel's queue. It leaves half of the usual `ulimit -n` to the run.
const PLACES: usize = 512;
const ANONYMOUS_CALLS: u32 = 64;
/// The first byte of every TLS handshake. HTTP/2 in clear begins with a letter.
const TLS_HANDSHAKE: u8 = 0x16;
/// How long a connection that was never admitted is still read from once it is done with.
const LINGER: Duration = Duration::from_secs(1);
/// Accepting fails at once and again while the process is out of file descriptors.
const AFTER_FAILURE: Duration = Duration::from_millis(50);

/// What the guard knows of a call's connection.
pub(super) struct Visit {
    pub peer: SocketAddr,
    /// Given up on admission.
    place: Mutex<Option<OwnedSemaphorePermit>>,
    anonymous_calls: AtomicU32,
}

impl Visit {
    pub fn admit(&self) {
        self.place.lock().take();
    }

    pub fn count_anonymous_call(&self) {
        self.anonymous_calls.fetch_add(1, Ordering::Relaxed);
    }

    fn is_admitted(&self) -> bool {
        self.place.lock().is_none()
    }
}

/// A socket, or what stands for one in tests.
pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

/// A connection that fails once it has outstayed its welcome, even in the middle of a handshake.
pub(super) struct Visitor<S: Stream = TcpStream> {
    /// Taken only when it is dropped.
    stream: Option<S>,
    visit: Arc<Visit>,
    /// Dropped on admission.
    deadline: Option<Pin<Box<Sleep>>>,
}

/// What shakes hands with a visitor, and where it goes then.
type Encrypted = (TlsAcceptor, mpsc::Sender<TlsStream<Visitor>>);

/// Accepts connections for ever. Those that begin a TLS handshake go to `tls`, if it is given, and the rest to `clear`.
pub(super) async fn receive(
    listener: TcpListener,
    admit_all: bool,
    clear: mpsc::Sender<Visitor>,
    tls: Option<Encrypted>,
) {
    let places = Arc::new(Semaphore::new(PLACES));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                debug!("cannot accept a connection: {error}");
                sleep(AFTER_FAILURE).await;
                continue;
            }
        };
        // It fails only on a connection that is already gone.
        drop(stream.set_nodelay(true));
        let visitor = Visitor::new(stream, peer, (!admit_all).then_some(place));
        match &tls {
            Some(tls) => drop(tokio::spawn(sort(visitor, clear.clone(), tls.clone()))),
            None => drop(clear.send(visitor).await),
        }
    }
}

async fn sort(visitor: Visitor, clear: mpsc::Sender<Visitor>, (acceptor, tls): Encrypted) {
    let mut first = [0];
    if let Some(stream) = &visitor.stream
        && let Ok(Ok(1)) = timeout(HANDSHAKE, stream.peek(&mut first)).await
    {
        if first != [TLS_HANDSHAKE] {
            drop(clear.send(visitor).await);
        } else if let Ok(stream) = acceptor.accept(visitor).await.inspect_err(|error| debug!("no handshake: {error}")) {
            drop(tls.send(stream).await);
        }
    }
}

impl<S: Stream> Visitor<S> {
    fn new(stream: S, peer: SocketAddr, place: Option<OwnedSemaphorePermit>) -> Self {
        let visit = Arc::new(Visit { peer, place: Mutex::new(place), anonymous_calls: AtomicU32::new(0) });
        Self { stream: Some(stream), visit, deadline: Some(Box::pin(sleep(HANDSHAKE))) }
    }

    /// The stream, while it is welcome. The task is woken at the deadline, however silent the peer is.
    fn welcome(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut S>> {
        self.deadline.take_if(|_| self.visit.is_admitted());
        if let Some(deadline) = &mut self.deadline
            && (deadline.as_mut().poll(context).is_ready()
                || self.visit.anonymous_calls.load(Ordering::Relaxed) > ANONYMOUS_CALLS)
        {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the peer has shown no credential"));
        }
        self.stream()
    }

    fn stream(&mut self) -> io::Result<Pin<&mut S>> {
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl<S: Stream> Drop for Visitor<S> {
    /// Closing on unread data resets the connection, and the peer would never read the TLS alert that says why.
    fn drop(&mut self) {
        if !self.visit.is_admitted()
            && let (Some(mut stream), Ok(runtime)) = (self.stream.take(), Handle::try_current())
        {
            let visit = Arc::clone(&self.visit);
            runtime.spawn(timeout(LINGER, async move {
                let _keeps_its_place = visit;
                stream.shutdown().await?;
                copy(&mut stream, &mut sink()).await
            }));
        }
    }
}

impl Connected for Visitor {
    type ConnectInfo = Arc<Visit>;

    fn connect_info(&self) -> Arc<Visit> {
        Arc::clone(&self.visit)
    }
}

impl<S: Stream> AsyncRead for Visitor<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.get_mut().welcome(context)?.poll_read(context, buffer)
    }
}

impl<S: Stream> AsyncWrite for Visitor<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().welcome(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().welcome(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.as_ref().is_some_and(S::is_write_vectored)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().stream()?.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().stream()?.poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, DuplexStream, duplex},
        time::Instant,
    };

    use super::*;

    fn arrive(places: &Arc<Semaphore>) -> (Visitor<DuplexStream>, DuplexStream) {
        let ((ours, theirs), place) = (duplex(1), Arc::clone(places).try_acquire_owned().unwrap());
        (Visitor::new(ours, ([127, 0, 0, 1], 1).into(), Some(place)), theirs)
    }

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_neither_speaks_nor_reads_is_let_go_at_the_deadline() {
        let (places, began) = (Arc::new(Semaphore::new(2)), Instant::now());
        let ((mut silent, _silent), (mut deaf, _deaf)) = (arrive(&places), arrive(&places));
        let (read, written) = tokio::join!(silent.read_u8(), deaf.write_all(b"more than fits"));
        assert!(read.is_err() && written.is_err());
        assert_eq!(began.elapsed(), HANDSHAKE);
        drop((silent, deaf));
        drop(places.acquire_many(2).await);
        assert_eq!(began.elapsed(), HANDSHAKE + LINGER);
    }

    #[tokio::test(start_paused = true)]
    async fn admission_frees_the_place_and_lifts_the_deadline() {
        let places = Arc::new(Semaphore::new(1));
        let (mut visitor, _peer) = arrive(&places);
        visitor.visit.admit();
        assert_eq!(places.available_permits(), 1);
        assert!(timeout(100 * HANDSHAKE, visitor.read_u8()).await.is_err(), "it is still waiting");
    }

    #[tokio::test(start_paused = true)]
    async fn anonymous_calls_are_counted() {
        let (mut visitor, mut peer) = arrive(&Arc::new(Semaphore::new(1)));
        for call in 1..=ANONYMOUS_CALLS + 1 {
            visitor.visit.count_anonymous_call();
            peer.write_u8(0).await.unwrap();
            assert_eq!(visitor.read_u8().await.is_ok(), call <= ANONYMOUS_CALLS);
        }
    }
}
