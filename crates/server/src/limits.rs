//! Bounds on what a document may hold. A parser builds a tree hundreds of times the size of the
//! densest text, so a limit on bytes alone does not bound its memory.

use std::io::{self, Read};

use toml_parser::Source;
use toml_parser::lexer::TokenKind;

/// For a configuration file of any format: room for about 50,000 namespaces.
pub const FILE: Limit = Limit { containers: 150_000, values: 1_000_000 };
/// For a JSON-RPC request: room for a batch of about 20,000 calls.
pub const REQUEST: Limit = Limit { containers: 100_000, values: 500_000 };

/// The parser's memory for a TOML table would hold about this many values.
const VALUES_PER_TABLE: usize = 5;

#[derive(Clone, Copy)]
pub struct Limit {
    /// Tables, objects and arrays.
    containers: usize,
    values: usize,
}

impl Limit {
    fn check(self, containers: usize, values: usize) -> Result<(), String> {
        if containers > self.containers {
            Err(format!(
                "it is too large; the limit is {} tables, objects and arrays",
                self.containers
            ))
        } else if values > self.values {
            Err(format!("it is too large; the limit is {} values", self.values))
        } else {
            Ok(())
        }
    }

    /// Each part of a dotted key may make a table. Comments and lines cost as much as values do.
    pub fn check_toml(self, text: &str) -> Result<(), String> {
        let (mut containers, mut tokens, mut previous) = (0, 0, TokenKind::Newline);
        for kind in Source::new(text).lex().map(|token| token.kind()) {
            let is_second_bracket = kind == TokenKind::LeftSquareBracket && previous == kind;
            let opens = [TokenKind::Dot, TokenKind::LeftCurlyBracket, TokenKind::LeftSquareBracket];
            containers += usize::from(opens.contains(&kind) && !is_second_bracket);
            tokens += 1;
            // A line such as `key = 1` has six.
            self.check(containers, tokens / 2 + containers * VALUES_PER_TABLE)?;
            previous = kind;
        }
        Ok(())
    }

    /// Fails once the JSON that has passed through is over the limit.
    pub fn json<R: Read>(self, reader: R) -> Counted<R> {
        Counted { reader, limit: self, containers: 0, values: 0, place: Place::Outside }
    }
}

pub struct Counted<R> {
    reader: R,
    limit: Limit,
    containers: usize,
    values: usize,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    Outside,
    InString,
    Escaped,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        for &byte in &buffer[..len] {
            match (self.place, byte) {
                (Place::Outside, b'"') | (Place::Escaped, _) => self.place = Place::InString,
                (Place::InString, b'"') => self.place = Place::Outside,
                (Place::InString, b'\\') => self.place = Place::Escaped,
                (Place::Outside, b'[' | b'{') => self.containers += 1,
                (Place::Outside, b',') => self.values += 1,
                _ => {}
            }
        }
        self.limit.check(self.containers, self.values).map(|()| len).map_err(io::Error::other)
    }
}
