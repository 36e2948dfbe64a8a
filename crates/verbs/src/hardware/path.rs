//! Paths and peers, to and from their C form.

use super::ffi::{self, Plain};
use crate::{Gid, Mtu, Path, Peer};

pub(super) fn mtu(code: u32) -> Mtu {
    Mtu::at_most(128 << code.min(5)).unwrap_or(Mtu::B256)
}

impl From<Gid> for ffi::ibv_gid {
    fn from(gid: Gid) -> Self {
        Self { raw: gid.0, _align: [] }
    }
}

impl From<&Path> for ffi::ibv_ah_attr {
    fn from(path: &Path) -> Self {
        Self {
            grh: ffi::ibv_global_route {
                dgid: path.gid.into(),
                flow_label: path.flow_label,
                sgid_index: path.source_index,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            },
            dlid: path.lid,
            sl: path.service_level,
            src_path_bits: path.path_bits,
            static_rate: 0,
            is_global: (path.gid != Gid::default()).into(),
            port_num: path.port,
        }
    }
}

impl From<&ffi::ibv_ah_attr> for Path {
    fn from(path: &ffi::ibv_ah_attr) -> Self {
        Self {
            gid: if path.is_global == 0 { Gid::default() } else { Gid(path.grh.dgid.raw) },
            lid: path.dlid,
            port: path.port_num,
            source_index: path.grh.sgid_index,
            traffic_class: path.grh.traffic_class,
            hop_limit: path.grh.hop_limit,
            flow_label: path.grh.flow_label,
            service_level: path.sl,
            path_bits: path.src_path_bits,
        }
    }
}

impl From<&Peer> for ffi::ibv_qp_attr {
    fn from(peer: &Peer) -> Self {
        Self {
            ah_attr: (&peer.path).into(),
            dest_qp_num: peer.number,
            sq_psn: peer.send_psn,
            rq_psn: peer.receive_psn,
            path_mtu: peer.mtu as u32,
            max_dest_rd_atomic: peer.responder_resources,
            max_rd_atomic: peer.initiator_depth,
            timeout: peer.ack_timeout,
            retry_cnt: peer.retry_count,
            rnr_retry: peer.rnr_retry_count,
            min_rnr_timer: peer.rnr_timer,
            ..Self::zeroed()
        }
    }
}

impl From<&ffi::ibv_qp_attr> for Peer {
    fn from(pair: &ffi::ibv_qp_attr) -> Self {
        Self {
            path: (&pair.ah_attr).into(),
            number: pair.dest_qp_num,
            send_psn: pair.sq_psn & 0xff_ffff,
            receive_psn: pair.rq_psn & 0xff_ffff,
            mtu: mtu(pair.path_mtu),
            responder_resources: pair.max_dest_rd_atomic,
            initiator_depth: pair.max_rd_atomic,
            ack_timeout: pair.timeout,
            retry_count: pair.retry_cnt,
            rnr_retry_count: pair.rnr_retry,
            rnr_timer: pair.min_rnr_timer,
        }
    }
}
