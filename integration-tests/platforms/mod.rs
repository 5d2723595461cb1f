//! SageMaker's contract and KServe's protocol.
