//! Artifacts in and out, a chunk at a time.

use super::{Service, blocking, digest};
use crate::dispatcher::Command;
use prefixlab_core::digest::Digest;
use prefixlab_proto::{CHUNK_BYTES, Chunk};
use std::io::Read;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, codegen::BoxStream};

impl Service {
    pub(super) async fn receive(&self, mut chunks: Streaming<Chunk>) -> Result<(), Status> {
        let first = chunks.message().await?.ok_or_else(|| Status::invalid_argument("the upload is empty"))?;
        let (expected, attempt, artifacts) = (digest(&first.digest)?, first.attempt, self.lab.artifacts());
        let mut draft = blocking(move || artifacts.draft()).await?;
        let mut next = Some(first);
        while let Some(chunk) = next {
            draft = blocking(move || draft.append(&chunk.data).map(|()| draft)).await?;
            next = chunks.message().await?;
        }
        if let Some(attempt) = attempt
            && !self.handle.ask(|reply| Command::IsCurrent { attempt, reply }).await?
        {
            return Err(Status::permission_denied(format!("attempt {attempt} no longer holds its job")));
        }
        blocking(move || draft.finish(expected)).await
    }

    pub(super) async fn send(&self, digest: Digest) -> Result<BoxStream<Chunk>, Status> {
        let artifacts = self.lab.artifacts();
        let mut file = blocking(move || Ok(std::fs::File::open(artifacts.verified_path(digest)?)?)).await?;
        let (sender, chunks) = tokio::sync::mpsc::channel(2);
        tokio::task::spawn_blocking(move || {
            loop {
                let mut data = Vec::with_capacity(CHUNK_BYTES);
                let chunk = match file.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data) {
                    Ok(0) => return,
                    Ok(_) => Ok(Chunk { data, ..Chunk::default() }),
                    Err(error) => Err(Status::data_loss(format!("cannot read the artifact {digest}: {error}"))),
                };
                if sender.blocking_send(chunk).is_err() {
                    return;
                }
            }
        });
        Ok(Box::pin(ReceiverStream::new(chunks)))
    }
}
