//! The tokens of a poll group's event loop.

use longbus_reactor::Reactor;

/// What an event is for.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    Wake,
    /// By port identifier.
    Listener(u32),
    /// By member, and the member's own token.
    Member(u32, u32),
}

impl Token {
    const LISTENERS: u32 = u32::MAX - 1;
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Wake => Reactor::WAKE_TOKEN,
            Token::Listener(port) => Self::from(Token::LISTENERS) << 32 | Self::from(port),
            Token::Member(member, own) => Self::from(member) << 32 | Self::from(own),
        }
    }
}

impl From<u64> for Token {
    #[expect(clippy::cast_possible_truncation, reason = "it takes the two halves apart")]
    fn from(token: u64) -> Self {
        match ((token >> 32) as u32, token as u32) {
            _ if token == Reactor::WAKE_TOKEN => Self::Wake,
            (Self::LISTENERS, port) => Self::Listener(port),
            (member, own) => Self::Member(member, own),
        }
    }
}
