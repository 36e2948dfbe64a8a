//! Calling a running server.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Snapshot;
use crate::rpc::socket;

/// Where the packaged service has its socket.
const SERVICE_SOCKET: &str = "/run/longbus/longbus.sock";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub struct Control {
    /// The server's control socket [default: $XDG_RUNTIME_DIR/longbus.sock if that exists, else
    /// /run/longbus/longbus.sock]
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Reply<T> {
    result: Option<T>,
    #[serde(default)]
    error: Value,
}

impl Control {
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.call("longbus_get_snapshot", &json!({}))
    }

    pub fn call<T: DeserializeOwned>(&self, method: &str, params: &Value) -> Result<T> {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let own = || socket::default_path().filter(|path| path.exists());
        let path = self.control.clone().or_else(own).unwrap_or_else(|| SERVICE_SOCKET.into());
        ask(&path, &request).with_context(|| format!("cannot ask the server at {}", path.display()))
    }
}

fn ask<T: DeserializeOwned>(path: &Path, request: &Value) -> Result<T> {
    let mut stream = UnixStream::connect(path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("{error}; run this as the server's user or as root"),
        _ => anyhow!("{error}; start `longbus serve`, or name its socket with --control"),
    })?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(request.to_string().as_bytes())?;
    let mut line = String::new();
    match BufReader::new(stream).read_line(&mut line) {
        Ok(0) => bail!("it closed the connection"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("it did not answer within {PATIENCE:?}")
        }
        other => other?,
    };
    let Reply { result, error } = serde_json::from_str(&line).context("its reply is unreadable")?;
    result.ok_or_else(|| anyhow!("it refused: {}", error["message"]))
}
