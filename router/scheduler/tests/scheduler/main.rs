mod sim;
mod simulation;
mod stories;
