//! Prompts and thoughts, from the run file to the transcript.
