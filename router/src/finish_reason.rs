//! Why an output has ended. Each API has its own words for it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Length,
    EndToken,
    StopString,
    /// A chat's reply has called tools, and is complete.
    ToolCalls,
}
