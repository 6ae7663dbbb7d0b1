//! What a process proves itself with and whom it trusts, the same for the doors that it keeps and those it knocks at.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use tonic::transport::Certificate;
use troupe_input::InputError;

use crate::{door::tls, token::Token};

const TOKEN: &str = "TROUPE_TOKEN";
pub(crate) const IN_CLEAR: &str = "TROUPE_TOKEN_IN_CLEAR";
const TOKEN_FILE: Source = Source { flag: "--token-file", variable: "TROUPE_TOKEN_FILE" };
const CERT: Source = Source { flag: "--tls-cert", variable: "TROUPE_TLS_CERT" };
const KEY: Source = Source { flag: "--tls-key", variable: "TROUPE_TLS_KEY" };
const CA: Source = Source { flag: "--tls-ca", variable: "TROUPE_TLS_CA" };
const SERVER_CA: Source = Source { flag: "--tls-server-ca", variable: "TROUPE_TLS_SERVER_CA" };

/// The flags that name credentials. None takes a secret as its value.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct CredentialArgs {
    /// A file with the token that the run's processes share [env: TROUPE_TOKEN_FILE, or the token in TROUPE_TOKEN]
    #[arg(long, value_name = "FILE", help_heading = "Credentials")]
    pub token_file: Option<PathBuf>,
    /// This process's certificate chain, in PEM; a server with one speaks TLS [env: TROUPE_TLS_CERT]
    #[arg(long, value_name = "FILE", help_heading = "Credentials")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM [env: TROUPE_TLS_KEY]
    // A key given by mistake starts with hyphens, and would be printed as an unknown flag.
    #[arg(long, value_name = "FILE", allow_hyphen_values = true, help_heading = "Credentials")]
    pub tls_key: Option<PathBuf>,
    /// The authority that every peer's certificate must come from; a server asks its clients for one [env: TROUPE_TLS_CA]
    #[arg(long, value_name = "FILE", help_heading = "Credentials")]
    pub tls_ca: Option<PathBuf>,
    /// The authority of the servers that are dialled [default: --tls-ca, or the system's] [env: TROUPE_TLS_SERVER_CA]
    #[arg(long, value_name = "FILE", help_heading = "Credentials")]
    pub tls_server_ca: Option<PathBuf>,
}

/// A token, a certificate and authorities, each optional and absent by default. A `Debug` would print the key.
#[derive(Clone, Default)]
pub struct Credentials {
    pub(crate) token: Option<Token>,
    /// The user trusts the network with the token, as under a service mesh.
    pub(crate) in_clear: bool,
    pub(crate) identity: Option<Identity>,
    pub(crate) client_authority: Option<Certificate>,
    pub(crate) server_authority: Option<Certificate>,
}

/// A certificate chain and its key, in PEM.
#[derive(Clone)]
pub(crate) struct Identity {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

/// The two ways to name one file.
struct Source {
    flag: &'static str,
    variable: &'static str,
}

/// A file's contents, and how the user named it.
struct Given {
    origin: String,
    bytes: Vec<u8>,
}

impl CredentialArgs {
    /// Reads and checks the files. A flag wins over its variable, and an empty variable counts as unset.
    pub fn load(&self) -> Result<Credentials, InputError> {
        self.load_with(|name| env::var_os(name))
    }

    pub(crate) fn load_with(&self, variables: impl Fn(&str) -> Option<OsString>) -> Result<Credentials, InputError> {
        let variable = |name: &str| variables(name).filter(|value| !value.is_empty());
        let read = |source: Source, flag: &Option<PathBuf>| match (flag, variable(source.variable)) {
            (Some(path), _) => Given::read(source.flag, path).map(Some),
            (None, Some(path)) => Given::read(source.variable, path.as_ref()).map(Some),
            (None, None) => Ok(None),
        };
        let token = read(TOKEN_FILE, &self.token_file)?
            .or_else(|| variable(TOKEN).map(|token| Given { origin: TOKEN.into(), bytes: token.into_vec() }));
        let identity = match (read(CERT, &self.tls_cert)?, read(KEY, &self.tls_key)?) {
            (Some(cert), Some(key)) => Some(identity(&cert, &key)?),
            (None, None) => None,
            _ => return Err(InputError::new("--tls-cert and --tls-key go together, and only one is given")),
        };
        let authority = read(CA, &self.tls_ca)?.as_ref().map(Given::certificates).transpose()?;
        let for_servers = read(SERVER_CA, &self.tls_server_ca)?.as_ref().map(Given::certificates).transpose()?;
        Ok(Credentials {
            token: token.map(|given| Token::new(&given.bytes).map_err(|problem| given.error(problem))).transpose()?,
            in_clear: variable(IN_CLEAR).is_some_and(|value| value == "1" || value == "true"),
            identity,
            server_authority: for_servers.or_else(|| authority.clone()),
            client_authority: authority,
        })
    }
}

impl Credentials {
    /// A random token that no other process knows, for a door between two parts of this one.
    pub fn private() -> anyhow::Result<Self> {
        Ok(Self { token: Some(Token::random()?), ..Self::default() })
    }

    /// Gives a child process the token, in place of whatever credentials it would inherit.
    pub fn share_with(&self, child: &mut std::process::Command) {
        child.env(TOKEN, self.token.as_ref().map(Token::secret).unwrap_or_default());
    }
}

impl Given {
    fn read(name: &str, path: &Path) -> Result<Self, InputError> {
        let shown = path.to_string_lossy();
        let origin = if shown.contains("-----BEGIN") || shown.contains(['\n', '\r']) {
            format!("{name} (not shown, as it looks like a file's contents; give the file's path)")
        } else {
            format!("{name} {shown}")
        };
        let bytes = fs::read(path).map_err(|error| InputError(format!("{origin}: {error}")))?;
        Ok(Self { origin, bytes })
    }

    fn certificates(&self) -> Result<Certificate, InputError> {
        // TLS would take a file with none for an empty list, and then blame every peer.
        if !String::from_utf8_lossy(&self.bytes).contains("-----BEGIN CERTIFICATE-----") {
            return Err(self.error("it holds no certificate in PEM"));
        }
        Ok(Certificate::from_pem(&self.bytes))
    }

    fn error(&self, problem: &str) -> InputError {
        InputError(format!("{}: {problem}", self.origin))
    }
}

fn identity(cert: &Given, key: &Given) -> Result<Identity, InputError> {
    let identity = Identity { chain: cert.certificates()?.into_inner(), key: key.bytes.clone() };
    let unfit = |error| key.error(&format!("it must be the unencrypted PEM key of {}: {error}", cert.origin));
    tls::acceptor(&identity, None).map(|_| identity).map_err(unfit)
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn a_secret_in_place_of_its_path_is_not_printed() {
        for secret in ["-----BEGIN PRIVATE KEY-----\nhush\n", "-----BEGIN PRIVATE KEY----- hush", "hush\nhush"] {
            let flags =
                CredentialArgs::augment_args(Command::new("a")).try_get_matches_from(["a", "--tls-key", secret]);
            let flagged = CredentialArgs::from_arg_matches(&flags.unwrap()).unwrap().load_with(|_| None);
            let named = CredentialArgs::default().load_with(|name| (name == KEY.variable).then(|| secret.into()));
            for (InputError(error), name) in [(flagged.err().unwrap(), KEY.flag), (named.err().unwrap(), KEY.variable)]
            {
                assert!(error.starts_with(name) && error.contains("path") && !error.contains("hush"), "{error}");
            }
        }
    }

    #[test]
    fn a_flag_wins_over_a_variable_and_a_file_over_a_value() {
        let folder = tempfile::tempdir().unwrap();
        let [flagged, named] = ["flagged", "named"].map(|name| {
            fs::write(folder.path().join(name), format!("{name}\r\n")).unwrap();
            folder.path().join(name)
        });
        for (flag, file, expected) in [
            (Some(flagged), named.clone(), "Bearer flagged"),
            (None, named, "Bearer named"),
            (None, PathBuf::new(), "Bearer value"),
        ] {
            let credentials = CredentialArgs { token_file: flag, ..Default::default() }.load_with(|name| match name {
                "TROUPE_TOKEN" => Some("value".into()),
                "TROUPE_TOKEN_FILE" => Some(file.clone().into()),
                _ => None,
            });
            assert!(credentials.unwrap().token.unwrap().is_in(expected.as_bytes()), "{expected}");
        }
    }
}
