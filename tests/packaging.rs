//! What the packaged files must agree on with the code.

use std::time::Duration;

#[test]
fn systemd_waits_longer_for_a_stop_than_the_server_does() {
    let mut unit = include_str!("../packaging/longbus.service").lines();
    let minutes = unit.find_map(|line| line.strip_prefix("TimeoutStopSec=")?.strip_suffix("min"));
    let waits = Duration::from_secs(60) * minutes.unwrap().parse().unwrap();
    let deadline = longbus_target::Options::default().shutdown_timeout;
    assert!(waits >= deadline + Duration::from_secs(30), "{waits:?} for {deadline:?}");
}
