//! A call's parameters, taken one by one so that every error names one.

use std::net::SocketAddr;

use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeOwned, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::Value;

use crate::error::{Error, ErrorKind};
use crate::value::Settings;

/// The name of SPDK's default target, which is the only one here.
const TARGET_NAME: &str = "nvmf_tgt";

#[derive(Clone)]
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

    /// Whether a parameter is this word, in any letter case. It is left to be taken.
    pub fn is(&self, name: &str, word: &str) -> bool {
        self.values
            .get(name)
            .and_then(Value::as_str)
            .is_some_and(|it| it.eq_ignore_ascii_case(word))
    }

    /// Takes the parameters that are the fields of a struct.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        T::deserialize(Fields(self)).map_err(|error| malformed(error.to_string()))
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

    /// The names of all that nobody took.
    pub fn into_names(self) -> Vec<String> {
        self.values.into_iter().map(|(name, _)| name).collect()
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

/// Gives a struct the parameters that it has fields for.
struct Fields<'a>(&'a mut Params);

impl<'de> Deserializer<'de> for Fields<'_> {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        self.0.known.extend(fields);
        let given = fields
            .iter()
            .filter_map(|&name| Some((name, Named(name, self.0.values.remove(name)?))));
        visitor.visit_map(MapDeserializer::new(given))
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("parameters are read into a struct"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// A parameter, which is never null, and whose errors name it.
struct Named(&'static str, Value);

impl<'de> Deserializer<'de> for Named {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        let Self(name, value) = self;
        value
            .deserialize_any(visitor)
            .map_err(|it| de::Error::custom(format!("parameter {name:?}: {it}")))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        visitor.visit_some(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit struct
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, serde_json::Error> for Named {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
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

/// An object without its null members, which SPDK leaves out.
pub fn compact(mut object: Value) -> Value {
    if let Some(members) = object.as_object_mut() {
        members.retain(|_, value| !value.is_null());
    }
    object
}
