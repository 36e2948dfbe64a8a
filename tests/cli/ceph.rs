//! Gateways in front of Ceph. The ignored tests need the cluster that tests/root/ceph.test starts.

mod data;
mod failover;
mod fencing;
mod identifiers;
mod library;
mod osds;
mod outage;
mod pools;
mod rig;
mod settings;
mod upgrade;
