//! A call's parameters, taken one by one so that every error names one.

use std::net::SocketAddr;

use longbus_wire::Address;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind};
use crate::value::Settings;

/// The name of SPDK's default target, which is the only one here.
const TARGET_NAME: &str = "nvmf_tgt";

pub struct Params {
    values: Settings,
    ignored: Vec<String>,
    /// The names that the method takes.
    known: Vec<&'static str>,
}

impl Params {
    pub fn new(mut values: Settings) -> Self {
        values
            .retain(|name, value| !value.is_null() && (name != "tgt_name" || value != TARGET_NAME));
        Self { values, ignored: Vec::new(), known: Vec::new() }
    }

    pub fn optional<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
    ) -> Result<Option<T>, Error> {
        self.known.push(name);
        let value = self.values.remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| malformed(format!("parameter {name:?}: {error}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T, Error> {
        self.optional(name)?.ok_or_else(|| malformed(format!("parameter {name:?} is missing")))
    }

    pub fn flag(&mut self, name: &'static str) -> Result<bool, Error> {
        Ok(self.optional(name)?.unwrap_or_default())
    }

    /// Reads a parameter that is an object of parameters.
    pub fn object<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut inner = Self::new(self.required(name)?);
        let value = read(&mut inner)?;
        self.ignored.extend(inner.finish()?);
        Ok(value)
    }

    pub fn address(&mut self, name: &'static str) -> Result<Address, Error> {
        self.object(name, |params| {
            let transport: String = params.required("trtype")?;
            let ip: String = params.required("traddr")?;
            let port: Option<String> = params.optional("trsvcid")?;
            let family: Option<String> = params.optional("adrfam")?;
            let socket = socket_address(&ip, port.as_deref().unwrap_or("4420"))?;
            match family.filter(|given| !given.eq_ignore_ascii_case(address_family(socket))) {
                Some(family) => Err(Error::invalid(format!(
                    "adrfam {family:?} does not suit {ip}; use {}",
                    address_family(socket)
                ))),
                None => Ok(Address::new(&transport, socket)),
            }
        })
    }

    /// Accepts parameters that tune something which does not exist here.
    pub fn tuning(&mut self, names: &[&'static str]) {
        for name in names {
            if self.values.remove(*name).is_some_and(|value| !is_off(&value)) {
                self.ignored.push((*name).to_owned());
            }
        }
    }

    /// Refuses parameters that turn on a feature which does not exist here.
    pub fn unsupported(&mut self, names: &[&'static str]) -> Result<(), Error> {
        names.iter().try_for_each(|name| self.only(name, is_off))
    }

    /// Refuses a parameter unless it asks for what is done anyway.
    pub fn only(&mut self, name: &str, usual: impl Fn(&Value) -> bool) -> Result<(), Error> {
        match self.values.remove(name).filter(|value| !usual(value)) {
            Some(value) => {
                Err(Error::invalid(format!("{name} = {value} is not supported; leave it out")))
            }
            None => Ok(()),
        }
    }

    /// Refuses what nobody took, and returns the names of the tuning that was ignored.
    pub fn finish(&mut self) -> Result<Vec<String>, Error> {
        self.only("tgt_name", |_| false)?;
        match self.values.keys().next() {
            Some(name) if self.known.is_empty() => {
                Err(malformed(format!("parameter {name:?} is unknown; this method takes none")))
            }
            Some(name) => Err(malformed(format!(
                "parameter {name:?} is unknown; use one of: {}",
                self.known.join(", ")
            ))),
            None => Ok(self.ignored.clone()),
        }
    }
}

/// Reads an IP address and a port, as SPDK and nvmetcli write them.
pub fn socket_address(ip: &str, port: &str) -> Result<SocketAddr, Error> {
    let bare = ip.trim().trim_matches(['[', ']']);
    let text =
        if bare.contains(':') { format!("[{bare}]:{port}") } else { format!("{bare}:{port}") };
    text.parse().map_err(|_| {
        Error::invalid(format!(
            "traddr {ip:?} and trsvcid {port:?} are not an IP address and a port; write them like \
             192.0.2.1 and 4420"
        ))
    })
}

pub fn product(count: u64, unit: u64) -> Result<u64, Error> {
    let large = || Error::invalid(format!("{count} times {unit} bytes is too large"));
    count.checked_mul(unit).ok_or_else(large)
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_u64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(list) => list.is_empty(),
        Value::Object(members) => members.values().all(is_off),
    }
}

fn malformed(message: String) -> Error {
    Error::new(ErrorKind::Malformed, message)
}

fn address_family(socket: SocketAddr) -> &'static str {
    if socket.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// An address as SPDK writes it.
pub fn address_json(address: &Address) -> Value {
    let text = address.socket.to_string();
    let (ip, port) = text.rsplit_once(':').unwrap_or_default();
    json!({
        "trtype": address.transport.to_ascii_uppercase(),
        "adrfam": address_family(address.socket),
        "traddr": ip.trim_matches(['[', ']']),
        "trsvcid": port,
    })
}

/// An object without its null members, which SPDK leaves out.
pub fn compact(mut object: Value) -> Value {
    if let Some(members) = object.as_object_mut() {
        members.retain(|_, value| !value.is_null());
    }
    object
}
