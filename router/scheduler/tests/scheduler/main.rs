mod ahead;
mod deaths;
mod drafts;
mod sim;
mod simulation;
mod stories;
