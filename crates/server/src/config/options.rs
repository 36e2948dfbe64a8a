//! A namespace's table, among whose keys are those of its kind of disk.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use toml::Spanned;

use crate::disk::CLASSES;

type Options = Vec<(String, Spanned<Value>)>;

/// `#[serde(flatten)]` would do this too, but lose the line of each key and of each mistake.
pub struct WithOptions<T> {
    pub table: T,
    /// The keys that some kind of disk has.
    pub options: Options,
}

fn known() -> impl Iterator<Item = &'static str> {
    CLASSES.iter().flat_map(|class| class.options).copied()
}

impl<T: Serialize> Serialize for WithOptions<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Flat<'a, T> {
            #[serde(flatten)]
            table: &'a T,
            #[serde(flatten)]
            options: serde_json::Map<String, Value>,
        }
        let options = self.options.iter().map(|(key, it)| (key.clone(), it.get_ref().clone()));
        Flat { table: &self.table, options: options.collect() }.serialize(to)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for WithOptions<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(TableVisitor(PhantomData))
    }
}

struct TableVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TableVisitor<T> {
    type Value = WithOptions<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Self::Value, A::Error> {
        let mut options = Vec::new();
        let sieve = Sieve { entries, options: &mut options };
        Ok(WithOptions { table: T::deserialize(MapAccessDeserializer::new(sieve))?, options })
    }
}

/// The entries of a table, with the options set aside.
struct Sieve<'a, A> {
    entries: A,
    options: &'a mut Options,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Sieve<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        mut seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        loop {
            match self.entries.next_key_seed(KeySeed(seed))? {
                None => return Ok(None),
                Some(Sorted::Field(field)) => return Ok(Some(field)),
                Some(Sorted::Option(name, unused)) => {
                    self.options.push((name, self.entries.next_value()?));
                    seed = unused;
                }
            }
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.entries.next_value_seed(seed)
    }
}

struct KeySeed<K>(K);

enum Sorted<Field, K> {
    Field(Field),
    Option(String, K),
}

impl<'de, K: DeserializeSeed<'de>> DeserializeSeed<'de> for KeySeed<K> {
    type Value = Sorted<K::Value, K>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        let key = String::deserialize(from)?;
        if known().any(|option| option == key) {
            return Ok(Sorted::Option(key, self.0));
        }
        self.0.deserialize(key.into_deserializer()).map(Sorted::Field).map_err(
            |error: de::value::Error| {
                let options: std::collections::BTreeSet<_> = known().collect();
                de::Error::custom(format!("{error}, `{}`", Vec::from_iter(options).join("`, `")))
            },
        )
    }
}
