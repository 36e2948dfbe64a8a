//! DH-HMAC-CHAP on a queue that has just connected.

use longbus_auth::dhchap::{Credentials, Initiator, MAX_MESSAGE_BYTES};
use longbus_wire::fabrics::{self, AUTHENTICATION_REQUIRED, DISCOVERY_NQN};
use longbus_wire::opcode::fctype;

use crate::{Data, Error, Options, Queue, Result};

/// In the result of Connect: authenticate, and then connect again over TLS.
const CONCATENATION_REQUIRED: u64 = 1 << 18;

impl Queue {
    /// Does what the `result` of Connect to subsystem `nqn` demands.
    pub(crate) fn authenticate(&mut self, result: u64, nqn: &str, options: &Options) -> Result<()> {
        if result & CONCATENATION_REQUIRED != 0 {
            return Err(Error::Unsupported(
                "secure channel concatenation, which the target requires,".into(),
            ));
        }
        let controller_key = options.dhchap_controller_key.clone();
        if result & AUTHENTICATION_REQUIRED == 0 {
            // An impostor must not get by through not asking.
            if controller_key.is_some() && self.id() == 0 && nqn != DISCOVERY_NQN {
                return Err(Error::Reply(
                    "does not authenticate this host, so it cannot prove its own key",
                ));
            }
            return Ok(());
        }
        let key = options.dhchap_key.clone().ok_or(Error::NoKey)?;
        let credentials = Credentials::new(&options.host_nqn, nqn, key, controller_key);
        let (mut initiator, negotiate) =
            Initiator::start(credentials, options.dhchap_policy.clone(), self.id());
        let mut next = Some(negotiate);
        loop {
            let sent = next.map_or(Ok(()), |message| self.send_message(message));
            match initiator.outcome() {
                Some(outcome) => return outcome.map_err(Error::Authentication).and(sent),
                None => sent?,
            }
            let receive =
                fabrics::authentication(fctype::AUTHENTICATION_RECEIVE, MAX_MESSAGE_BYTES);
            let done =
                self.execute(receive, Data::In(vec![0; MAX_MESSAGE_BYTES as usize]))?.success()?;
            next = initiator.handle_message(done.data.bytes());
        }
    }

    fn send_message(&mut self, message: Vec<u8>) -> Result<()> {
        let len_bytes = u32::try_from(message.len()).unwrap_or(MAX_MESSAGE_BYTES);
        let send = fabrics::authentication(fctype::AUTHENTICATION_SEND, len_bytes);
        self.execute(send, Data::Out(message))?.success().map(drop)
    }
}
