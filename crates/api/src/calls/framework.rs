//! The methods behind SPDK's `save_config` and `load_config`.

use serde_json::Value;

calls! {
    /// Lists the methods.
    GetMethods = "rpc_get_methods" -> Vec<String> {
        /// Only those that can be called now.
        current: Option<bool>,
        /// No method has an alias, so this changes nothing.
        include_aliases: Option<bool>,
    }

    /// Gives the release of SPDK whose methods these are.
    GetVersion = "spdk_get_version" -> Value {}

    /// Lists the names that [`GetFrameworkConfig`] takes.
    GetFrameworkSubsystems = "framework_get_subsystems" -> Value {}

    /// Gives the calls that would make a part of the configuration again.
    GetFrameworkConfig = "framework_get_config" -> Value {
        /// `keyring`, `bdev` or `nvmf`.
        name: String,
        /// The calls are never in batches, so this changes nothing.
        with_batches: Option<bool>,
    }

    /// Answers at once, since a server that answers has started.
    StartInit = "framework_start_init" -> bool {}

    /// The same.
    WaitInit = "framework_wait_init" -> bool {}
}
