//! The `OTEL_*` variables. The SDK reads most of them itself, but passes over a wrong one in silence, so all are checked here.

use std::{ffi::OsString, fs, time::Duration};

use tonic::{
    codegen::http::{HeaderName, HeaderValue},
    transport::Uri,
};
use tracing::warn;
use troupe_input::InputError;

/// Spans that may wait for the collector. A step of long episodes has more than the SDK's default of 2,048.
const QUEUE: u64 = 16_384;
/// The queue's memory is set aside at the start.
const LONGEST_QUEUE: u64 = 1 << 22;
const DAY_IN_MILLISECONDS: u64 = 86_400_000;
const SAMPLERS: [&str; 6] = [
    "always_on",
    "always_off",
    "traceidratio",
    "parentbased_always_on",
    "parentbased_always_off",
    "parentbased_traceidratio",
];

/// It has no `Debug`, as it may hold a key.
pub(super) struct Config {
    pub grpc: bool,
    /// Complete, with its scheme and any path.
    pub endpoint: Uri,
    pub timeout: Duration,
    pub queue: usize,
    pub service: Option<String>,
    /// In PEM: whom to trust in place of the system's authorities.
    pub authority: Option<Vec<u8>>,
    /// In PEM: a certificate and its key.
    pub identity: Option<[Vec<u8>; 2]>,
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;

struct Variable {
    name: String,
    value: String,
}

impl Config {
    /// `None` if traces are off, in which case no other variable is looked at.
    pub fn read(lookup: Lookup) -> Result<Option<Self>, InputError> {
        let (get, otlp) = (|name| Variable::get(lookup, name), |end| Variable::of_exporter(lookup, end));
        let Some(endpoint) = otlp("ENDPOINT") else { return Ok(None) };
        let is_true = |variable: Option<Variable>| Ok(choice(variable, &["true", "false"])? == Some("true"));
        if is_true(get("OTEL_SDK_DISABLED"))? || choice(get("OTEL_TRACES_EXPORTER"), &["otlp", "none"])? == Some("none")
        {
            return Ok(None);
        }
        let grpc = choice(otlp("PROTOCOL"), &["http/protobuf", "grpc"])? == Some("grpc");
        if choice(otlp("COMPRESSION"), &["none", "gzip", "zstd"])?.is_some_and(|name| name != "none") {
            warn!("spans are sent uncompressed, whatever OTEL_EXPORTER_OTLP_COMPRESSION says");
        }
        check_sampler(get("OTEL_TRACES_SAMPLER"), get("OTEL_TRACES_SAMPLER_ARG"))?;
        check_pairs(get("OTEL_RESOURCE_ATTRIBUTES"), |key, _| !key.is_empty())?;
        check_pairs(otlp("HEADERS"), |key, value| {
            HeaderName::try_from(key).is_ok() && !value.is_empty() && HeaderValue::try_from(value).is_ok()
        })?;
        if let Some(headers) = otlp("HEADERS")
            && endpoint.value.parse().is_ok_and(|uri: tonic::transport::Uri| {
                uri.scheme_str() == Some("http") && !troupe_input::secrets::is_loopback(uri.host().unwrap_or_default())
            })
            && headers
                .value
                .split(',')
                .filter_map(|pair| pair.split_once('='))
                .any(|(key, _)| troupe_input::secrets::is_secret(key, ""))
        {
            return Err(headers.error("a key would cross the network in clear; give the collector's https:// address"));
        }
        number(get("OTEL_BSP_SCHEDULE_DELAY"), DAY_IN_MILLISECONDS, "milliseconds")?;
        number(get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"), LONGEST_QUEUE, "spans")?;
        let file = |end| otlp(end).map(|variable| variable.read_pem()).transpose();
        let identity = match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
            (Some(certificate), Some(key)) => Some([certificate, key]),
            (None, None) => None,
            _ => {
                let both = "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY";
                return Err(InputError(format!("{both} go together, and only one is given")));
            }
        };
        Ok(Some(Self {
            grpc,
            endpoint: endpoint.address(grpc, is_true(otlp("INSECURE"))?)?,
            timeout: Duration::from_millis(
                number(otlp("TIMEOUT"), DAY_IN_MILLISECONDS, "milliseconds")?.unwrap_or(10_000),
            ),
            queue: number(get("OTEL_BSP_MAX_QUEUE_SIZE"), LONGEST_QUEUE, "spans")?.unwrap_or(QUEUE) as usize,
            service: get("OTEL_SERVICE_NAME").map(|variable| variable.value),
            authority: file("CERTIFICATE")?,
            identity,
        }))
    }

    pub fn uses_tls(&self) -> bool {
        self.endpoint.scheme_str() == Some("https")
    }

    /// The collector, for the log. A path or a query could hold a key.
    pub fn collector(&self) -> String {
        let host = self.endpoint.authority().map_or("", |authority| authority.as_str());
        format!(
            "{host} ({}{})",
            if self.grpc { "grpc" } else { "http/protobuf" },
            if self.uses_tls() { ", TLS" } else { "" }
        )
    }
}

impl Variable {
    /// An empty variable counts as unset.
    fn get(lookup: Lookup, name: &str) -> Option<Self> {
        let value = lookup(name).filter(|value| !value.is_empty())?;
        Some(Self { name: name.into(), value: value.to_string_lossy().into_owned() })
    }

    /// The one for traces wins over the one for every signal.
    fn of_exporter(lookup: Lookup, end: &str) -> Option<Self> {
        ["TRACES_", ""].into_iter().find_map(|signal| Self::get(lookup, &format!("OTEL_EXPORTER_OTLP_{signal}{end}")))
    }

    fn error(&self, problem: &str) -> InputError {
        InputError(format!("{}: {problem}", self.name))
    }

    /// No error shows the value, which could hold a key.
    fn address(&self, grpc: bool, insecure: bool) -> Result<Uri, InputError> {
        let mut url = self.value.clone();
        if grpc && !url.contains("://") {
            url.insert_str(0, if insecure { "http://" } else { "https://" });
        } else if !grpc && !self.name.contains("_TRACES_") {
            url = format!("{}/v1/traces", url.trim_end_matches('/'));
        }
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        match uri.as_ref().and_then(|uri| Some((uri, uri.authority()?))) {
            Some((_, authority)) if authority.as_str().contains('@') => {
                Err(self.error("an address cannot carry a user name or password; use OTEL_EXPORTER_OTLP_HEADERS"))
            }
            Some((uri, authority))
                if !authority.host().is_empty() && (authority == authority.host() || authority.port().is_some()) =>
            {
                Ok(uri.clone())
            }
            _ => {
                Err(self
                    .error(&format!("write it as http://HOST:{0} or https://HOST:{0}", if grpc { 4317 } else { 4318 })))
            }
        }
    }

    /// No error shows the value, which could be a key that was given in place of its path.
    fn read_pem(&self) -> Result<Vec<u8>, InputError> {
        let bytes = fs::read(&self.value).map_err(|error| self.error(&format!("cannot read its file: {error}")))?;
        let is_pem = String::from_utf8_lossy(&bytes).contains("-----BEGIN ");
        if is_pem { Ok(bytes) } else { Err(self.error("its file is not in PEM")) }
    }
}

fn choice(variable: Option<Variable>, known: &[&'static str]) -> Result<Option<&'static str>, InputError> {
    let Some(variable) = variable else { return Ok(None) };
    let found = known.iter().find(|name| name.eq_ignore_ascii_case(&variable.value));
    let wrong = || variable.error(&format!("`{}` is not one of {}", variable.value, known.join(", ")));
    found.map(|&name| Some(name)).ok_or_else(wrong)
}

fn number(variable: Option<Variable>, most: u64, unit: &str) -> Result<Option<u64>, InputError> {
    let Some(variable) = variable else { return Ok(None) };
    let wrong = || variable.error(&format!("`{}` is not a number of {unit} from 1 to {most}", variable.value));
    variable.value.parse().ok().filter(|number| (1..=most).contains(number)).map(Some).ok_or_else(wrong)
}

fn check_sampler(sampler: Option<Variable>, ratio: Option<Variable>) -> Result<(), InputError> {
    let Some(sampler) = sampler else { return Ok(()) };
    // The SDK knows them in lower case only.
    if !SAMPLERS.contains(&sampler.value.as_str()) {
        return Err(sampler.error(&format!("`{}` is not one of {}", sampler.value, SAMPLERS.join(", "))));
    }
    match ratio.filter(|_| sampler.value.ends_with("ratio")) {
        Some(ratio) if !ratio.value.parse().is_ok_and(|ratio| (0.0..=1.0).contains(&ratio)) => {
            Err(ratio.error(&format!("`{}` is not a share from 0 to 1", ratio.value)))
        }
        _ => Ok(()),
    }
}

/// No error shows the value, since headers hold keys.
fn check_pairs(variable: Option<Variable>, is_valid: impl Fn(&str, &str) -> bool) -> Result<(), InputError> {
    let Some(variable) = variable else { return Ok(()) };
    let is_pair = |entry: &str| entry.split_once('=').is_some_and(|(key, value)| is_valid(key.trim(), value.trim()));
    match variable.value.split_terminator(',').position(|entry| !is_pair(entry)) {
        Some(index) => Err(variable.error(&format!("entry {} is not NAME=VALUE; commas part the entries", index + 1))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `variables` are `NAME=VALUE` without `OTEL_`, parted by spaces. `OTLP` stands for `EXPORTER_OTLP`.
    fn read(variables: &str) -> Result<Option<Config>, InputError> {
        let variables = variables.replace("OTLP", "EXPORTER_OTLP");
        Config::read(&|name| {
            let start = format!("{}=", name.strip_prefix("OTEL_")?);
            variables.split(' ').rev().find_map(|entry| entry.strip_prefix(&start)).map(OsString::from)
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
    fn the_endpoint_follows_the_specification() {
        for (variables, expected) in [
            ("OTLP_ENDPOINT=http://a:4318/", "http://a:4318/v1/traces"),
            ("OTLP_ENDPOINT=https://a/otlp", "https://a/otlp/v1/traces"),
            ("OTLP_ENDPOINT=http://a OTLP_TRACES_ENDPOINT=http://[::1]:1/in", "http://[::1]:1/in"),
            ("OTLP_ENDPOINT=a:4317 OTLP_PROTOCOL=grpc", "https://a:4317/"),
            ("OTLP_ENDPOINT=a:4317 OTLP_TRACES_PROTOCOL=grpc OTLP_INSECURE=true", "http://a:4317/"),
        ] {
            assert_eq!(read(variables).unwrap().unwrap().endpoint.to_string(), expected);
        }
    }

    #[test]
    fn a_wrong_variable_is_named_and_no_secret_is_shown() {
        for wrong in [
            "OTLP_ENDPOINT=a:4318",
            "OTLP_ENDPOINT=http://a:port",
            "OTLP_TRACES_ENDPOINT=ftp://a/hush",
            "OTLP_ENDPOINT=http://me:hush@a",
            "OTLP_PROTOCOL=http/json",
            "OTLP_HEADERS=a=b,hush",
            "OTLP_HEADERS=a:b=hush",
            "OTLP_TIMEOUT=10s",
            "OTLP_COMPRESSION=zip",
            "OTLP_CERTIFICATE=/dev/null",
            "OTLP_CLIENT_KEY=-----BEGIN-hush",
            "BSP_MAX_QUEUE_SIZE=0",
            "BSP_SCHEDULE_DELAY=0",
            "TRACES_EXPORTER=zipkin",
            "TRACES_SAMPLER=sometimes",
            "TRACES_SAMPLER_ARG=10",
            "RESOURCE_ATTRIBUTES=team",
            "SDK_DISABLED=yes",
        ] {
            let InputError(error) =
                read(&format!("OTLP_ENDPOINT=http://a TRACES_SAMPLER=traceidratio {wrong}")).err().expect(wrong);
            let name = wrong.split('=').next().unwrap().replace("OTLP", "EXPORTER_OTLP");
            assert!(error.starts_with(&format!("OTEL_{name}: ")) && !error.contains("hush"), "{wrong}: {error}");
        }
    }
}
