//! The transports that are built in.

use longbus_target::Target;
use longbus_target::transport::Factory;
use serde_json::json;

use crate::error::Error;
use crate::value::Settings;

pub fn register(target: &Target) -> Result<(), Error> {
    target.register_transport(longbus_rdma::Rdma)?;
    Ok(target.register_transport(longbus_tcp::Tcp)?)
}

/// Refuses a transport that is not built in, or settings that it does not take.
pub fn check(name: &str, settings: &Settings) -> Result<(), Error> {
    let checked = match name {
        "rdma" => longbus_rdma::Rdma.create(&json!(settings)).map(drop),
        "tcp" => longbus_tcp::Tcp.create(&json!(settings)).map(drop),
        _ => {
            return Err(Error::invalid(format!(
                "transport {name:?} is not supported; use tcp or rdma"
            )));
        }
    };
    checked.map_err(|cause| Error::invalid(cause).at(format!("transport {name}")))
}
