//! The cases of [`conformance_tests!`](crate::conformance_tests). Each takes a maker of fabrics.

#![expect(missing_docs, reason = "each name says what is checked")]

pub mod atomicity;
pub mod data;
pub mod sharing;
pub mod teardown;
