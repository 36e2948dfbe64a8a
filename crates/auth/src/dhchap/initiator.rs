//! The host's side.

use super::message::{self, Reader, Reply};
use super::{Challenge, Credentials, Failure, Policy, Prover, library, same};
use crate::hash::Secret;

/// The host's side of one exchange.
pub struct Initiator {
    credentials: Credentials,
    policy: Policy,
    transaction: u16,
    state: State,
}

enum State {
    AwaitingChallenge,
    /// With the response that the controller must give, if it was challenged.
    AwaitingSuccess1(Option<Secret>),
    Ended(Result<(), Failure>),
}

impl Initiator {
    /// Returns it with the first message to send. `transaction` is any number.
    pub fn start(credentials: Credentials, policy: Policy, transaction: u16) -> (Self, Vec<u8>) {
        let negotiate = message::negotiate(transaction, &policy);
        (Self { credentials, policy, transaction, state: State::AwaitingChallenge }, negotiate)
    }

    /// Takes the data of an Authentication Receive, and returns any message to send. Until there
    /// is an [`outcome`](Self::outcome), another must then be received.
    pub fn handle_message(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        if self.outcome().is_some() {
            return None;
        }
        let answer;
        (self.state, answer) = self.step(message).unwrap_or_else(|failure| {
            let notice = message::failure(message::FAILURE2, self.transaction, failure);
            (State::Ended(Err(failure)), Some(notice))
        });
        answer
    }

    /// How the exchange ended.
    pub fn outcome(&self) -> Option<Result<(), Failure>> {
        if let State::Ended(result) = self.state { Some(result) } else { None }
    }

    fn step(&self, message: &[u8]) -> Result<(State, Option<Vec<u8>>), Failure> {
        let (kind, transaction, body) = Reader::open(message)?;
        match (kind, &self.state) {
            (message::FAILURE1, _) => Ok((State::Ended(Err(body.failure())), None)),
            _ if transaction != self.transaction => Err(Failure::Payload),
            (message::CHALLENGE, State::AwaitingChallenge) => self.reply(body),
            (message::SUCCESS1, State::AwaitingSuccess1(None)) => Ok((State::Ended(Ok(())), None)),
            (message::SUCCESS1, State::AwaitingSuccess1(Some(expected))) => {
                if !same(expected, body.success1()?) {
                    return Err(Failure::ControllerKey);
                }
                Ok((State::Ended(Ok(())), Some(message::success2(transaction))))
            }
            _ => Err(Failure::Sequence),
        }
    }

    fn reply(&self, body: Reader<'_>) -> Result<(State, Option<Vec<u8>>), Failure> {
        let (credentials, transaction) = (&self.credentials, self.transaction);
        let (hash, group, its_challenge, its_public) = body.challenge(&self.policy)?;
        if !group.admits(its_public).map_err(library)? {
            return Err(Failure::Payload);
        }
        let own = group.generate().map_err(library)?;
        let shared = group.agree(&own, its_public).map_err(library)?;
        let prover = Prover { credentials, transaction, hash, shared };
        let challenge =
            credentials.controller_key.as_ref().map(|_| Challenge::random(hash)).transpose()?;
        let expected = challenge.as_ref().map(|ours| prover.controller(ours)).transpose()?;
        let reply =
            Reply { response: &prover.host(&its_challenge)?, challenge, public: &own.public };
        Ok((
            State::AwaitingSuccess1(expected),
            Some(message::reply(transaction, hash, group, &reply)),
        ))
    }
}
