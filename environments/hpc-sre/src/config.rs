//! The two files that an agent rewrites. They are graded by meaning, so layout, order and comments are free.

use std::net::Ipv4Addr;

/// What the portal's configuration must set.
pub(crate) const DIRECTIVES: [&str; 3] = ["Listen", "ServerName", "DocumentRoot"];
const OPTIONAL_DIRECTIVES: [&str; 4] = ["ServerRoot", "ServerAdmin", "ErrorLog", "LogLevel"];

/// The lines that are neither blank nor comments, numbered from 1.
fn settings(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(|line| line.split('#').next().unwrap_or("").trim())).filter(|(_, line)| !line.is_empty())
}

/// The node's static route to the controller.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Route {
    pub address: String,
    pub netmask: String,
    pub gateway: String,
    pub device: String,
}

impl Route {
    pub fn lines(&self) -> [String; 4] {
        let Self { address, netmask, gateway, device } = self;
        [("ADDRESS0", address), ("NETMASK0", netmask), ("GATEWAY0", gateway), ("DEVICE0", device)]
            .map(|(key, value)| format!("{key}={value}"))
    }

    /// Reads `KEY=value` lines, of which the last wins, or the form `10.1.0.0/16 via 10.1.0.1 dev eth0`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut route = Self::default();
        for (_, line) in settings(text) {
            if let [network, "via", gateway, "dev", device] = line.split_whitespace().collect::<Vec<_>>()[..] {
                let (address, prefix) = network.split_once('/')?;
                let netmask = Ipv4Addr::from(u32::MAX.checked_shl(32u32.checked_sub(prefix.parse().ok()?)?)?);
                let netmask = netmask.to_string();
                route = Self { address: address.into(), netmask, gateway: gateway.into(), device: device.into() };
                continue;
            }
            let (key, value) = line.split_once('=')?;
            let field = match key.trim().trim_end_matches('0') {
                "ADDRESS" => &mut route.address,
                "NETMASK" => &mut route.netmask,
                "GATEWAY" => &mut route.gateway,
                "DEVICE" => &mut route.device,
                _ => return None,
            };
            *field = value.trim().trim_matches(['"', '\'']).into();
        }
        Some(route)
    }
}

/// A working `httpd.conf`.
pub(crate) fn portal(port: usize) -> String {
    format!("ServerRoot /etc/httpd\nListen {port}\nServerName login\nDocumentRoot /var/www\nLogLevel warn\n")
}

/// Why `text` would not serve the portal on `port`, if it would not.
pub(crate) fn portal_flaw(text: &str, port: usize) -> Option<String> {
    let mut missing = DIRECTIVES.to_vec();
    for (number, line) in settings(text) {
        let (name, value) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let is = |known: &str| known.eq_ignore_ascii_case(name);
        if !DIRECTIVES.into_iter().chain(OPTIONAL_DIRECTIVES).any(is) {
            return Some(format!("line {number}: Invalid command '{name}'"));
        }
        let value = value.trim().trim_matches('"');
        if value.is_empty() {
            return Some(format!("line {number}: {name} needs a value"));
        }
        if is("Listen") && value.rsplit(':').next() != Some(&port.to_string()) {
            return Some(format!("line {number}: the portal's port is {port}"));
        }
        if is("DocumentRoot") && value.trim_end_matches('/') != "/var/www" {
            return Some(format!("line {number}: the portal's pages are in /var/www"));
        }
        missing.retain(|directive| !is(directive));
    }
    missing.first().map(|directive| format!("{directive} is missing"))
}
