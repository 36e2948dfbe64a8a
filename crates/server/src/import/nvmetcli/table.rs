//! One object of the file. Its keys are taken one by one, so that those left over can be named.

use std::fmt::Display;
use std::str::FromStr;

use serde_json::{Map, Value};

use crate::error::Error;
use crate::import::address::c_number;

pub struct Table(Map<String, Value>);

impl Table {
    pub fn new(value: Value) -> Result<Self, Error> {
        match value {
            Value::Object(members) => Ok(Self(members)),
            _ => Err(Error::invalid("it is not a JSON object; save the file again")),
        }
    }

    /// `attr.serial` is `serial` within `attr` or else, as configfs names it, `attr_serial`.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        let flat = self.0.remove(&key.replace('.', "_"));
        let nested = key.split_once('.').and_then(|(name, member)| {
            let group = self.0.get_mut(name)?.as_object_mut()?;
            let value = group.remove(member);
            if group.is_empty() {
                self.0.remove(name);
            }
            value
        });
        let is_set = |value: &Value| !value.is_null() && value != "";
        nested.filter(is_set).or(flat.filter(is_set))
    }

    /// nvmetcli writes any value to configfs as text. Blank text is no value.
    pub fn text(&mut self, key: &str) -> Result<Option<String>, Error> {
        self.take(key).map_or(Ok(None), |value| text(&value).map_err(|error| error.at(key)))
    }

    pub fn required(&mut self, key: &str) -> Result<String, Error> {
        self.text(key)?.ok_or_else(|| Error::invalid(format!("it has no {key}")))
    }

    pub fn parsed<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<T>, Error> {
        let value = self.text(key)?.map(|text| text.parse()).transpose();
        value.map_err(|error| Error::invalid(error).at(key))
    }

    /// The kernel decides by the first letter, or the first two.
    pub fn flag(&mut self, key: &str) -> Result<Option<bool>, Error> {
        self.convert(key, "0 or 1", |text| match text.to_ascii_lowercase().as_bytes() {
            [b'1' | b'y' | b't', ..] | [b'o', b'n', ..] => Some(true),
            [b'0' | b'n' | b'f', ..] | [b'o', b'f', ..] => Some(false),
            _ => None,
        })
    }

    /// A number that the kernel reads as C does, so that a leading zero makes it octal.
    pub fn number<T: TryFrom<i64>>(&mut self, key: &str) -> Result<Option<T>, Error> {
        self.convert(key, "a number in range", |text| c_number(text)?.try_into().ok())
    }

    /// A number that stays decimal after a leading zero.
    pub fn decimal<T: TryFrom<i64>>(&mut self, key: &str) -> Result<Option<T>, Error> {
        self.convert(key, "a number in range", |text| {
            let text = text.strip_suffix(".0").unwrap_or(text).replace('_', "");
            text.parse().ok().or_else(|| c_number(&text))?.try_into().ok()
        })
    }

    fn convert<T>(
        &mut self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let wrong = || Error::invalid(format!("{key} is {text:?}; make it {expected}"));
        read(&text).ok_or_else(wrong).map(Some)
    }

    pub fn list(&mut self, key: &str) -> Result<Vec<Value>, Error> {
        match self.take(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(all)) => Ok(all),
            Some(one @ Value::Object(_)) => Ok(vec![one]),
            Some(_) => Err(Error::invalid(format!("{key} is not a list; put it in brackets"))),
        }
    }

    pub fn names(&mut self, key: &str) -> Result<Vec<String>, Error> {
        let name = |value| Ok(text(&value).map_err(|error| error.at(key))?.unwrap_or_default());
        self.list(key)?.into_iter().map(name).collect()
    }

    /// The keys that nobody took, without their values.
    pub fn unread(self) -> Vec<String> {
        let names = |(name, value): (String, Value)| match value.as_object() {
            Some(group) if !group.is_empty() => {
                group.keys().map(|member| format!("{name}.{member}")).collect()
            }
            _ => vec![name],
        };
        self.0.into_iter().flat_map(names).collect()
    }
}

fn text(value: &Value) -> Result<Option<String>, Error> {
    let text = match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => return Err(Error::invalid("it is not a string or a number")),
    };
    Ok((!text.is_empty()).then_some(text))
}
