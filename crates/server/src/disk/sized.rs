//! What the kinds whose only setting is their size have in common.

use std::fmt;

use longbus_api::size;
use serde_json::{Value, json};

use crate::error::Error;
use crate::params::{Params, product};

pub fn parse(text: &str) -> Result<u64, Error> {
    size::parse(text.trim()).map_err(Error::invalid)
}

/// Writes the shortest text that reads as exactly `bytes`.
pub fn display(bytes: u64, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let short = size::display(bytes).replace(' ', "");
    if size::parse(&short) == Ok(bytes) { f.write_str(&short) } else { write!(f, "{bytes}") }
}

pub fn check(bytes: u64, block_bytes: u32) -> Result<(), Error> {
    if bytes == 0 {
        return Err(Error::invalid(format!(
            "the disk's size is zero; make it at least {block_bytes} bytes"
        )));
    }
    if !bytes.is_multiple_of(block_bytes.into()) {
        let whole = u128::from(bytes).next_multiple_of(block_bytes.into());
        return Err(Error::invalid(format!(
            "{bytes} bytes is not a whole number of {block_bytes}-byte blocks; make it {whole} bytes"
        )));
    }
    Ok(())
}

/// Reads the size and the block size.
pub fn create(params: &mut Params) -> Result<(u64, Option<u32>), Error> {
    let block_bytes: u32 = params.required("block_size")?;
    let size_bytes = product(params.required("num_blocks")?, block_bytes.into())?;
    params.tuning(&[
        "numa_id",
        "optimal_io_boundary",
        "optimal_write_size",
        "physical_block_size",
        "preferred_unmap_alignment",
        "preferred_unmap_granularity",
        "preferred_write_alignment",
        "preferred_write_granularity",
    ]);
    Ok((size_bytes, Some(block_bytes)))
}

pub fn params(bytes: u64, block_bytes: u32) -> Value {
    json!({ "num_blocks": bytes / u64::from(block_bytes) })
}
