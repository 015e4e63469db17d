//! What a worker process tells the command that keeps it: lines on its standard output, and its exit status.

/// It has a job that it can get on with.
pub const BUSY: &str = "busy";
pub const IDLE: &str = "idle";
// Any other line is the reason for the exit that follows.

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Left = 0,
    /// Starting again would not help.
    Refused = 2,
    /// A job has left it unusable.
    Stuck = 3,
    /// It handed its job back over a fault of its own, such as a full disk.
    Unfit = 4,
}
