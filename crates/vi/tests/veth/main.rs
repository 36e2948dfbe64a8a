//! The library on veth pairs, each test in network namespaces of its own.
//!
//! These need root, so `cargo test` lists them as ignored; tests/root/frames.test runs them.

mod discards;
mod domains;
mod filters;
mod lab;
mod rings;
