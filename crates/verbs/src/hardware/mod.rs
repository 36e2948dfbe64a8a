//! The provider on libibverbs and librdmacm.

use std::net::IpAddr;
use std::sync::Arc;

use crate::{Error, Result, provider};

pub(crate) fn devices() -> Result<Vec<Arc<dyn provider::Device>>> {
    Err(Error::Unsupported("libibverbs"))
}

pub(crate) fn owner(_address: IpAddr) -> Result<Option<(Arc<dyn provider::Device>, u8)>> {
    Err(Error::Unsupported("libibverbs"))
}
