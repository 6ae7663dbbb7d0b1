//! Streams of a file or of weights. One that is not read holds a few chunks, and only for a while.

use std::{
    path::Path,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time::timeout,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tokio_util::io::ReaderStream;
use tonic::Status;
use troupe_proto::Chunk;

use super::{
    service::Responses,
    version::{Form, Traffic, Version},
};

/// Small, because thousands of streams may each hold a few.
const CHUNK_BYTES: usize = 128 << 10;
/// How long a chunk may go unread.
const STALL: Duration = Duration::from_secs(60);

pub(super) async fn file(path: &Path, place: OwnedSemaphorePermit) -> Result<Responses<Chunk>, Status> {
    let mut chunks = ReaderStream::with_capacity(tokio::fs::File::open(path).await?, CHUNK_BYTES);
    Ok(stream(place, |sink| async move {
        while let Some(data) = chunks.try_next().await? {
            sink.send(data).await?;
        }
        Ok(())
    }))
}

/// `version`, for an actor that holds the weights with the hash `held`.
pub(super) fn weights(
    version: Arc<Version>,
    held: &[u8],
    traffic: Arc<Traffic>,
    place: OwnedSemaphorePermit,
) -> Responses<Chunk> {
    let form = version.form_for(held);
    stream(place, move |sink| async move {
        let length = version.encode(form, &traffic).await?;
        // A slow reader must not keep a version alive after its last lease.
        let weak = Arc::downgrade(&version);
        drop(version);
        for start in (0..length).step_by(CHUNK_BYTES) {
            sink.send(chunk(&weak, form, start).ok_or_else(not_needed)?).await?;
        }
        Ok(())
    })
}

pub(super) fn not_needed() -> Status {
    Status::not_found("no lease needs that version")
}

fn chunk(version: &Weak<Version>, form: Form, start: usize) -> Option<Bytes> {
    let version = version.upgrade()?;
    version.encoded(form)?.get(start..)?.chunks(CHUNK_BYTES).next().map(Bytes::copy_from_slice)
}

struct Sink(mpsc::Sender<Result<Chunk, Status>>);

impl Sink {
    async fn send(&self, data: Bytes) -> Result<(), Status> {
        match timeout(STALL, self.0.send(Ok(Chunk { data }))).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(Status::deadline_exceeded(format!("the stream was not read for {STALL:?}"))),
        }
    }
}

/// What `fill` sends, and then its error. It has a task of its own, so it runs whether or not the stream is polled.
fn stream<F>(place: OwnedSemaphorePermit, fill: impl FnOnce(Sink) -> F) -> Responses<Chunk>
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, chunks) = mpsc::channel(2);
    // Room for the error is set aside, so that a stream that was cut short never looks complete.
    let (last_word, filling) = (sender.clone().try_reserve_owned(), fill(Sink(sender)));
    tokio::spawn(async move {
        if let (Err(status), Ok(last_word)) = (filling.await, last_word) {
            last_word.send(Err(status));
        }
        drop(place);
    });
    Box::pin(ReceiverStream::new(chunks))
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use tokio::{sync::Semaphore, time::sleep};
    use tonic::Code;
    use troupe_episode::seed;
    use troupe_weights::Weights;

    use super::*;

    const COUNT: usize = 4 * CHUNK_BYTES;

    fn noise(seed: u64) -> Weights {
        Weights::new(seed::uniforms(seed).take(COUNT).map(bf16::from_f32).collect::<Vec<_>>())
    }

    async fn read(chunks: Responses<Chunk>) -> Result<Vec<u8>, Status> {
        Ok(chunks.map(|chunk| chunk.map(|chunk| chunk.data)).collect::<Result<Vec<_>, _>>().await?.concat())
    }

    #[tokio::test]
    async fn each_form_is_encoded_once_however_many_fetch_it_or_give_up() {
        let (old, new, traffic) = (noise(0), noise(1), Arc::new(Traffic::default()));
        let (version, places) =
            (Arc::new(Version::new(1, new.clone(), Some(old.clone()))), Arc::new(Semaphore::new(9)));
        let fetch =
            |held: &[u8]| weights(version.clone(), held, traffic.clone(), places.clone().try_acquire_owned().unwrap());
        drop(fetch(old.hash()));
        for delta in [fetch(old.hash()), fetch(old.hash())] {
            let delta = read(delta).await.unwrap();
            assert!(Weights::decode(&delta, None, COUNT, new.hash()).is_err());
            assert_eq!(Weights::decode(&delta, Some(&old), COUNT, new.hash()).unwrap(), new);
        }
        let snapshot = read(fetch(&[])).await.unwrap();
        assert_eq!(Weights::decode(&snapshot, None, COUNT, new.hash()).unwrap(), new);
        let (deltas, snapshots) = (traffic.of(Form::Delta), traffic.of(Form::Snapshot));
        assert_eq!((deltas.encoded, deltas.fetched, snapshots.encoded), (1, 3, 1));
        assert_eq!(snapshots.last_bytes, snapshot.len() as u64);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_reader_keeps_neither_the_version_nor_its_place() {
        let (version, places) = (Arc::new(Version::new(0, noise(0), None)), Arc::new(Semaphore::new(1)));
        let weak = Arc::downgrade(&version);
        let mut stalled = weights(version.clone(), &[], Arc::default(), places.clone().try_acquire_owned().unwrap());
        stalled.next().await.unwrap().unwrap();
        sleep(STALL / 2).await;
        drop(version);
        assert_eq!((weak.strong_count(), places.available_permits()), (0, 0));
        sleep(STALL).await;
        assert_eq!(places.available_permits(), 1);
        assert_eq!(read(stalled).await.unwrap_err().code(), Code::DeadlineExceeded);
    }
}
