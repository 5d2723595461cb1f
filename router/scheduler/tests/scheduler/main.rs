mod ahead;
mod crashes;
mod drafts;
mod pooling;
mod sim;
mod simulation;
mod stories;
