//! Calling a running server.

use std::env;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::calls::{Call, Upgrade, Upgraded};

/// Where the packaged service has its socket.
const SERVICE_SOCKET: &str = "/run/longbus/longbus.sock";
const TIMEOUT: Duration = Duration::from_secs(10);

/// Why a call has no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No reply came. The call may have been carried out all the same.
    #[error("cannot ask the server at {}: {cause}", socket.display())]
    Unanswered {
        /// The control socket.
        socket: PathBuf,
        /// What went wrong, with a remedy if there is one.
        cause: String,
    },
    /// The server answered with an error.
    #[error("the server refused: {message}")]
    Refused {
        /// JSON-RPC's error code.
        code: i64,
        /// The cause, without control characters.
        message: String,
    },
}

/// Where a server that is given no path has its control socket, if it can have one.
pub fn default_socket() -> Option<PathBuf> {
    let folder = env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty())?;
    Some(Path::new(&folder).join("longbus.sock"))
}

/// A way to a server's control socket. Each call makes a connection of its own.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    timeout: Duration,
}

#[derive(Deserialize)]
struct Reply<T> {
    result: Option<T>,
    #[serde(default)]
    error: Value,
}

impl Client {
    /// By default it uses the user's own server if there is one, and else the packaged service.
    pub fn new(socket: Option<PathBuf>) -> Self {
        let own = || default_socket().filter(|path| path.exists());
        Self {
            socket: socket.or_else(own).unwrap_or_else(|| SERVICE_SOCKET.into()),
            timeout: TIMEOUT,
        }
    }

    /// The same client, waiting this long for each reply instead of 10 s.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes a call, and waits for its reply.
    pub fn call<C: Call>(&self, call: &C) -> Result<C::Reply, Error> {
        self.ask(C::METHOD, call, self.timeout).map(|(reply, _)| reply)
    }

    /// The same for a method that has no type here, such as `bdev_aio_create`.
    pub fn request(&self, method: &str, params: &Value) -> Result<Value, Error> {
        self.ask(method, params, self.timeout).map(|(reply, _)| reply)
    }

    /// Upgrades the server, and returns once its old process has ended.
    pub fn upgrade(&self, call: &Upgrade) -> Result<Upgraded, Error> {
        let timeout = Duration::from_millis(call.timeout_ms.unwrap_or(60_000)) + TIMEOUT * 4;
        let (reply, mut stream) = self.ask(Upgrade::METHOD, call, timeout)?;
        // The call has succeeded, however the stream ends.
        let _ = io::copy(&mut stream, &mut io::sink());
        Ok(reply)
    }

    fn ask<R: DeserializeOwned>(
        &self,
        method: &str,
        call: &impl Serialize,
        timeout: Duration,
    ) -> Result<(R, UnixStream), Error> {
        let unanswered = |cause| Error::Unanswered { socket: self.socket.clone(), cause };
        let params = serde_json::to_value(call).map_err(|error| unanswered(error.to_string()))?;
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let (line, stream) = self.exchange(&request, timeout).map_err(unanswered)?;
        let Reply { result, error } = serde_json::from_str(&line)
            .map_err(|error| unanswered(format!("its reply is unreadable: {error}")))?;
        let refused = || Error::Refused {
            code: error["code"].as_i64().unwrap_or_default(),
            message: error["message"].as_str().unwrap_or_default().replace(char::is_control, " "),
        };
        Ok((result.ok_or_else(refused)?, stream))
    }

    fn exchange(&self, request: &Value, timeout: Duration) -> Result<(String, UnixStream), String> {
        let mut stream = UnixStream::connect(&self.socket).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => {
                format!("{error}; run this as the server's user or as root")
            }
            _ => format!("{error}; start `longbus serve`, or name its socket with --control"),
        })?;
        let mut line = String::new();
        let read = stream
            .set_read_timeout(Some(timeout))
            .and_then(|()| stream.write_all(request.to_string().as_bytes()))
            .and_then(|()| BufReader::new(&stream).read_line(&mut line));
        match read {
            Ok(0) => Err("it closed the connection".to_owned()),
            Ok(_) => Ok((line, stream)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(format!("it did not answer within {timeout:?}"))
            }
            Err(error) => Err(error.to_string()),
        }
    }
}
