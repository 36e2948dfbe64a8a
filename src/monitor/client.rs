//! Calling a running server.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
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
        self.ask(method, params, PATIENCE).map(|(result, _)| result)
    }

    /// Makes a call that may take `seconds` and more, and after which the server's process ends.
    pub fn last_call<T: DeserializeOwned>(
        &self,
        method: &str,
        params: &Value,
        seconds: u32,
    ) -> Result<T> {
        let (result, mut stream) =
            self.ask(method, params, Duration::from_secs(seconds.into()) + PATIENCE * 4)?;
        // The call has succeeded, however the stream ends.
        let _ = io::copy(&mut stream, &mut io::sink());
        Ok(result)
    }

    fn ask<T: DeserializeOwned>(
        &self,
        method: &str,
        params: &Value,
        patience: Duration,
    ) -> Result<(T, UnixStream)> {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let own = || socket::default_path().filter(|path| path.exists());
        let path = self.control.clone().or_else(own).unwrap_or_else(|| SERVICE_SOCKET.into());
        let (Reply { result, error }, stream) = exchange(&path, &request, patience)
            .with_context(|| format!("cannot ask the server at {}", path.display()))?;
        let reason = error["message"].as_str().unwrap_or_default().replace(char::is_control, " ");
        Ok((result.ok_or_else(|| anyhow!("the server refused: {reason}"))?, stream))
    }
}

fn exchange<T: DeserializeOwned>(
    path: &Path,
    request: &Value,
    patience: Duration,
) -> Result<(Reply<T>, UnixStream)> {
    let mut stream = UnixStream::connect(path).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("{error}; run this as the server's user or as root"),
        _ => anyhow!("{error}; start `longbus serve`, or name its socket with --control"),
    })?;
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(request.to_string().as_bytes())?;
    let mut line = String::new();
    match BufReader::new(&stream).read_line(&mut line) {
        Ok(0) => bail!("it closed the connection"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("it did not answer within {patience:?}")
        }
        other => other?,
    };
    Ok((serde_json::from_str(&line).context("its reply is unreadable")?, stream))
}
