//! The objects under one prefix of an S3 bucket. No error from here holds a credential.

use std::{fs::File, io::Write, os::unix::fs::FileExt, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::Uri;
use object_store::{
    Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
    aws::{AmazonS3Builder, AmazonS3ConfigKey as Key},
    client::ClientConfigKey,
    path::Path,
};
use tokio::task::JoinSet;
use troupe_input::{InputError, secrets};

/// A larger file travels in parts of this size. S3 takes 10,000 parts of at least 5 MiB.
const PART_BYTES: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 4;

pub(super) struct Store {
    objects: Arc<dyn ObjectStore>,
    prefix: Path,
    pub url: String,
}

impl Store {
    /// The store at `url`, with its endpoint and credentials from `builder`. Nothing is sent yet.
    pub fn new(url: &str, mut builder: AmazonS3Builder) -> anyhow::Result<Self> {
        // What is refused is not repeated, since it may be refused for holding a secret.
        let shape = "must be s3://BUCKET/PREFIX; credentials and the endpoint go in the AWS_* variables";
        let rest = url.strip_prefix("s3://").context(shape)?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        ensure!(is_name(bucket) && !prefix.contains(['?', '@']), shape);
        let prefix = Path::parse(prefix).ok().context(shape)?;

        // The client panics on what it cannot put in a request.
        let given = |key| builder.get_config_value(&key);
        ensure!(given(Key::Region).is_none_or(|region| is_name(&region)), "AWS_REGION is not the name of a region");
        for (key, name) in [(Key::AccessKeyId, "AWS_ACCESS_KEY_ID"), (Key::Token, "AWS_SESSION_TOKEN")] {
            let is_plain = given(key).is_none_or(|value| value.bytes().all(|byte| byte.is_ascii_graphic()));
            ensure!(is_plain, "{name} holds a space, a line break or a character outside ASCII");
        }
        if let Some(endpoint) = given(Key::S3Endpoint).or_else(|| given(Key::Endpoint)) {
            let is_host = |uri: &Uri| {
                uri.authority().is_some_and(|own| {
                    let port = own.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
                    !own.host().is_empty() && own.as_str() == format!("{}{port}", own.host())
                })
            };
            let uri = endpoint.parse().ok().filter(is_host);
            let scheme = uri.as_ref().and_then(Uri::scheme_str).filter(|scheme| ["http", "https"].contains(scheme));
            if scheme.context("AWS_ENDPOINT_URL must be http://HOST[:PORT] or https://HOST[:PORT]")? == "http" {
                let is_local = uri.as_ref().and_then(Uri::host).is_some_and(secrets::is_loopback);
                let is_allowed =
                    given(Key::Client(ClientConfigKey::AllowHttp)).is_some_and(|allowed| allowed == "true");
                ensure!(
                    is_local || is_allowed || given(Key::Token).is_none(),
                    "AWS_SESSION_TOKEN would cross the network in clear; use https://, or set AWS_ALLOW_HTTP=true"
                );
                builder = builder.with_config(Key::Client(ClientConfigKey::AllowHttp), "true");
            }
        }
        // Enough for a hiccup. An outage is the uploader's to wait out.
        let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        // Objects are deleted one at a time, which some stores have no bulk request for.
        let objects =
            builder.with_bucket_name(bucket).with_retry(retry).with_disable_bulk_delete(true).build().map_err(plain)?;
        Ok(Self { objects: Arc::new(objects), prefix, url: url.trim_end_matches('/').into() })
    }

    /// Tries each thing that a run needs leave to do. A refusal is the user's to mend, and an outage is not.
    pub async fn probe(&self, name: &str) -> anyhow::Result<()> {
        let (objects, path) = (&self.objects, self.path(name));
        let attempt = async {
            objects.list_with_delimiter(Some(&self.prefix)).await?;
            objects.put(&path, "probe".into()).await?;
            objects.head(&path).await?;
            let stale = UpdateVersion { e_tag: Some(format!("\"{:032}\"", 0)), version: None };
            let fenced = objects.put_opts(&path, "stale".into(), PutMode::Update(stale).into()).await;
            objects.delete(&path).await.map(|()| fenced)
        };
        let fenced = attempt.await.map_err(|error| {
            let error = plain(error).to_string();
            // A listing's error has no kind, so the status is only to be had from its text.
            let advice = match error.split_once("status code: ").and_then(|(_, status)| status.get(..3)) {
                Some("404") => "there is no such bucket",
                Some("401" | "403") => "these credentials may not list, write, read and delete there",
                Some("400") => "the request was refused; check AWS_REGION and the credentials",
                _ => {
                    return anyhow!(
                        "it cannot be reached; check AWS_ENDPOINT_URL, AWS_REGION and the credentials: {error}"
                    );
                }
            };
            InputError(format!("{advice}: {error}")).into()
        })?;
        let problem = match fenced {
            // The second says that the user has turned conditional writes off.
            Err(Error::Precondition { .. } | Error::NotImplemented { .. }) => return Ok(()),
            Err(error) => format!("it refuses a conditional write ({})", plain(error)),
            Ok(_) => "it ignores If-Match".into(),
        };
        bail!(InputError(format!(
            "{problem}, so fencing is off and two learners could overwrite each other's checkpoints; if there will \
             only be one at a time, set AWS_CONDITIONAL_PUT=disabled"
        )))
    }

    /// The names of the objects and folders in `folder`.
    pub async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let found = self.objects.list_with_delimiter(Some(&self.path(folder))).await.map_err(plain)?;
        let paths = found.objects.iter().map(|object| &object.location).chain(&found.common_prefixes);
        Ok(paths.filter_map(|path| Some(path.filename()?.to_owned())).collect())
    }

    /// A small object and its version, if it exists.
    pub async fn read(&self, name: &str) -> anyhow::Result<Option<(Bytes, UpdateVersion)>> {
        let found = match self.objects.get(&self.path(name)).await {
            Err(Error::NotFound { .. }) => return Ok(None),
            found => found.map_err(plain)?,
        };
        let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
        Ok(Some((found.bytes().await.map_err(plain)?, version)))
    }

    /// When an object was written, in the server's seconds, if it exists.
    pub async fn written_at(&self, name: &str) -> anyhow::Result<Option<i64>> {
        match self.objects.head(&self.path(name)).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found.map_err(plain)?.last_modified.timestamp())),
        }
    }

    /// Writes a small object, if it is still at the version `seen`, or still absent. Says whether it was.
    pub async fn replace(&self, name: &str, seen: Option<UpdateVersion>, bytes: Bytes) -> anyhow::Result<bool> {
        let (path, mode) = (self.path(name), seen.map_or(PutMode::Create, PutMode::Update));
        match self.objects.put_opts(&path, bytes.clone().into(), mode.into()).await {
            Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) => return Ok(false),
            // The user has said that this server has no conditional writes.
            Err(Error::NotImplemented { .. }) => self.objects.put(&path, bytes.into()).await,
            written => written,
        }
        .map_err(plain)?;
        Ok(true)
    }

    /// Uploads the first `bytes` of `file`. The object appears whole or not at all.
    pub async fn upload(&self, name: &str, file: &File, bytes: u64) -> anyhow::Result<()> {
        let path = self.path(name);
        if bytes <= PART_BYTES {
            return self.objects.put(&path, read_part(file, 0, bytes)?.into()).await.map(drop).map_err(plain);
        }
        let mut upload = self.objects.put_multipart(&path).await.map_err(plain)?;
        let sending = async {
            let mut parts = JoinSet::new();
            for start in part_starts(bytes) {
                if parts.len() == PARTS_AT_ONCE {
                    parts.join_next().await.transpose()?.transpose().map_err(plain)?;
                }
                parts.spawn(upload.put_part(read_part(file, start, bytes)?.into()));
            }
            while let Some(part) = parts.join_next().await {
                part?.map_err(plain)?;
            }
            upload.complete().await.map(drop).map_err(plain)
        };
        let sent: anyhow::Result<()> = sending.await;
        if sent.is_err() {
            // So that its parts are not billed for. It is apart, since in an outage it would only hold up the news.
            tokio::spawn(async move { upload.abort().await });
        }
        sent
    }

    /// Writes an object to `file`. Says whether it was there, with that many `bytes`.
    pub async fn download(&self, name: &str, mut file: &File, bytes: u64) -> anyhow::Result<bool> {
        let path = self.path(name);
        match self.objects.head(&path).await {
            Ok(object) if object.size == bytes => {}
            Ok(_) | Err(Error::NotFound { .. }) => return Ok(false),
            Err(error) => return Err(plain(error)),
        }
        for start in part_starts(bytes) {
            let part = self.objects.get_range(&path, start..bytes.min(start + PART_BYTES)).await.map_err(plain)?;
            file.write_all(&part).context("cannot write to the run directory")?;
        }
        Ok(true)
    }

    pub async fn delete(&self, name: &str) -> anyhow::Result<()> {
        self.objects.delete(&self.path(name)).await.map_err(plain)
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(name.split('/').filter(|part| !part.is_empty()).map(Into::into)).collect()
    }
}

/// The hash of the first `bytes` of `file`.
pub(super) fn hash(file: &File, bytes: u64) -> anyhow::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for start in part_starts(bytes) {
        hasher.update(&read_part(file, start, bytes)?);
    }
    Ok(hasher.finalize().to_string())
}

fn part_starts(bytes: u64) -> impl Iterator<Item = u64> {
    (0..bytes).step_by(PART_BYTES as usize)
}

fn read_part(file: &File, start: u64, end: u64) -> anyhow::Result<Vec<u8>> {
    let mut part = vec![0; PART_BYTES.min(end - start) as usize];
    file.read_exact_at(&mut part, start).context("cannot read from the run directory")?;
    Ok(part)
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// Of a server's answer, only its code is kept: the rest may repeat the key's id and the session token.
fn plain(error: Error) -> anyhow::Error {
    let text = error.to_string();
    let Some((request, answer)) = text.split_once('<') else {
        return anyhow!("{text} ({})", anyhow::Error::from(error).root_cause());
    };
    let code = answer.split_once("Code>").and_then(|(_, rest)| rest.split_once('<'));
    anyhow!("{request}{}", code.map_or("", |(code, _)| code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_the_servers_code_and_nothing_else_that_it_said() {
        let answer = "403 Forbidden: <?xml?><Error><Code>SignatureDoesNotMatch</Code><AWSAccessKeyId>AKIA1</AWSAccessKeyId>\
                      <CanonicalRequest>x-amz-security-token:hush</CanonicalRequest></Error>";
        let error = plain(Error::Generic { store: "S3", source: answer.into() });
        assert_eq!(format!("{error:#}"), "Generic S3 error: 403 Forbidden: SignatureDoesNotMatch");
    }
}
