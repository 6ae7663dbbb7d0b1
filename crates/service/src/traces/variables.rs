//! What the OpenTelemetry libraries leave to their caller: whether to trace at all, over which protocol, and the files
//! for TLS. They read the other `OTEL_*` variables themselves.

use std::{fs, time::Duration};

use opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT;
use tonic::transport::Uri;
use troupe_input::{InputError, secrets};

/// It has no `Debug`, as it may hold a key.
pub(super) struct Config {
    pub grpc: bool,
    pub tls: bool,
    /// For the log, so it has no path or query, which could hold a key.
    pub collector: String,
    pub timeout: Duration,
    /// In PEM: whom to trust in place of the system's authorities.
    pub authority: Option<Vec<u8>>,
    /// In PEM: a certificate and its key.
    pub identity: Option<[Vec<u8>; 2]>,
}

impl Config {
    /// `None` if traces are off. No error shows a value that could hold a key, as the exporter's own would.
    pub fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, InputError> {
        let get = |name: &str| Some((name.to_owned(), lookup(name).filter(|value| !value.is_empty())?));
        let otlp = |end| ["TRACES_", ""].iter().find_map(|signal| get(&format!("OTEL_EXPORTER_OTLP_{signal}{end}")));
        let is = |variable: Option<(_, String)>, word| variable.is_some_and(|(_, it)| it.eq_ignore_ascii_case(word));
        let is_off = is(get("OTEL_SDK_DISABLED"), "true") || is(get("OTEL_TRACES_EXPORTER"), "none");
        let Some((name, endpoint)) = otlp("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };

        let (variable, protocol) = otlp("PROTOCOL").unwrap_or_default();
        let (grpc, protocol) = match &*protocol.to_lowercase() {
            "grpc" => (true, "grpc"),
            "" | "http/protobuf" => (false, "http/protobuf"),
            _ => return Err(InputError(format!("{variable}: `{protocol}` is not one of http/protobuf, grpc"))),
        };
        let uri = endpoint.parse::<Uri>().unwrap_or_default();
        let (tls, address) = match (uri.scheme_str(), uri.authority().filter(|it| !it.as_str().contains('@'))) {
            (Some(scheme @ ("http" | "https")), Some(address)) => (scheme == "https", address),
            (None, Some(address)) if grpc => (!is(otlp("INSECURE"), "true"), address),
            _ => return Err(InputError(format!("{name}: write it as http://HOST:PORT or https://HOST:PORT"))),
        };
        if let Some((name, headers)) = otlp("HEADERS").filter(|_| !tls && !secrets::is_loopback(address.host()))
            && headers.split(',').filter_map(|pair| pair.split_once('=')).any(|(key, _)| secrets::is_secret(key, ""))
        {
            let problem = "a key would cross the network in clear; give the collector's https:// address";
            return Err(InputError(format!("{name}: {problem}")));
        }

        let file = |end| otlp(end).map(read_pem).transpose();
        let identity = match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
            (Some(certificate), Some(key)) => Some([certificate, key]),
            (None, None) => None,
            _ => return Err(InputError::new("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY go together")),
        };
        let timeout = otlp("TIMEOUT").and_then(|(_, milliseconds)| milliseconds.parse().ok());
        Ok(Some(Self {
            grpc,
            tls,
            collector: format!("{address} ({protocol}{})", if tls { ", TLS" } else { "" }),
            timeout: timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis),
            authority: file("CERTIFICATE")?,
            identity,
        }))
    }
}

fn read_pem((name, path): (String, String)) -> Result<Vec<u8>, InputError> {
    match fs::read(path) {
        Ok(bytes) if String::from_utf8_lossy(&bytes).contains("-----BEGIN ") => Ok(bytes),
        Ok(_) => Err(InputError(format!("{name}: its file is not in PEM"))),
        Err(error) => Err(InputError(format!("{name}: cannot read its file: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `variables` are `NAME=VALUE` without `OTEL_`, parted by spaces. `OTLP` stands for `EXPORTER_OTLP`.
    fn read(variables: &str) -> Result<Option<Config>, InputError> {
        let variables = variables.replace("OTLP", "EXPORTER_OTLP");
        Config::read(|name| {
            let start = format!("{}=", name.strip_prefix("OTEL_")?);
            variables.split(' ').rev().find_map(|entry| entry.strip_prefix(&start)).map(String::from)
        })
    }

    #[test]
    fn traces_are_off_without_an_endpoint_or_when_switched_off() {
        for off in [
            "OTLP_PROTOCOL=nonsense",
            "OTLP_ENDPOINT=",
            "OTLP_METRICS_ENDPOINT=http://a",
            "OTLP_ENDPOINT=http://a SDK_DISABLED=TRUE",
            "OTLP_ENDPOINT=http://a TRACES_EXPORTER=none",
        ] {
            assert!(read(off).unwrap().is_none(), "{off}");
        }
    }

    #[test]
    fn the_collector_is_named_without_its_path() {
        for (variables, expected) in [
            ("OTLP_ENDPOINT=https://a/hush OTLP_HEADERS=api-key=hush", "a (http/protobuf, TLS)"),
            ("OTLP_ENDPOINT=http://a OTLP_TRACES_ENDPOINT=http://[::1]:1/in", "[::1]:1 (http/protobuf)"),
            ("OTLP_ENDPOINT=a:4317 OTLP_PROTOCOL=grpc", "a:4317 (grpc, TLS)"),
            ("OTLP_ENDPOINT=a:4317 OTLP_TRACES_PROTOCOL=grpc OTLP_INSECURE=true", "a:4317 (grpc)"),
        ] {
            assert_eq!(read(variables).unwrap().unwrap().collector, expected);
        }
    }

    #[test]
    fn a_wrong_variable_is_named_and_no_secret_is_shown() {
        for wrong in [
            "OTLP_ENDPOINT=a:4318",
            "OTLP_TRACES_ENDPOINT=ftp://a/hush",
            "OTLP_ENDPOINT=http://me:hush@a",
            "OTLP_PROTOCOL=http/json",
            "OTLP_HEADERS=a=b,api-key=hush",
            "OTLP_HEADERS=api-key=hush OTLP_ENDPOINT=a:4317 OTLP_PROTOCOL=grpc OTLP_INSECURE=true",
            "OTLP_CERTIFICATE=/dev/null",
            "OTLP_CLIENT_KEY=-----BEGIN-hush",
        ] {
            let InputError(error) = read(&format!("OTLP_ENDPOINT=http://a {wrong}")).err().expect(wrong);
            let name = wrong.split('=').next().unwrap().replace("OTLP", "EXPORTER_OTLP");
            assert!(error.starts_with(&format!("OTEL_{name}: ")) && !error.contains("hush"), "{wrong}: {error}");
        }
    }
}
