//! What people are to be told. The store remembers it, so a restart or a second replica repeats nothing.

use crate::error::Error;
use crate::handle::Cases;

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    /// Equal for notices about the same thing.
    pub subject: String,
    pub line: String,
}

impl Cases {
    /// Takes all that needs a person now, and gives up to `most` that are to be sent. Unless they are
    /// said to be, they are given again after `retry_s`. A subject is news again once it has not
    /// come up for `forget_s`.
    #[doc(hidden)]
    pub async fn claim_notices(
        &self,
        present: &[Notice],
        most: usize,
        (retry_s, forget_s): (f64, f64),
    ) -> Result<Vec<Notice>, Error> {
        let now_s = self.0.now_s();
        let times = (now_s, now_s + retry_s, now_s - forget_s);
        self.0
            .timed(async { self.0.store().await?.claim_notices(present, most, times).await })
            .await
    }

    #[doc(hidden)]
    pub async fn notices_sent(&self, sent: &[Notice]) -> Result<(), Error> {
        self.0.timed(async { self.0.store().await?.notices_sent(sent).await }).await
    }
}
