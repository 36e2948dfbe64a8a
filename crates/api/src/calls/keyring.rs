//! Methods about keys. They name keys, and never carry one.

use std::path::PathBuf;

use serde_json::Value;

calls! {
    /// Gives a key file a name.
    AddKey = "keyring_file_add_key" -> bool {
        /// The name that hosts are given it by.
        name: String,
        /// An absolute path on the server.
        path: PathBuf,
    }

    /// Forgets a key that no host has.
    RemoveKey = "keyring_file_remove_key" -> bool {
        /// Its name.
        name: String,
    }

    /// Lists the keys.
    GetKeys = "keyring_get_keys" -> Value {}

    /// Replaces a host's keys. It keeps its TLS key unless it is given another, and keeps its
    /// other keys if it is given only that.
    SetKeys = "nvmf_subsystem_set_keys" -> bool {
        /// The subsystem.
        nqn: String,
        /// The host.
        host: String,
        /// The name of the key that the host proves.
        dhchap_key: Option<String>,
        /// The name of the key that the controller proves.
        dhchap_ctrlr_key: Option<String>,
        /// The name of its TLS key.
        psk: Option<String>,
    }
}
