//! For each line of JSON `[answer, reply]`, prints whether the reply is paid. `tests/reference/maths.py` runs it.

use std::{error::Error, io};

use troupe_maths::Answer;

fn main() -> Result<(), Box<dyn Error>> {
    for line in io::stdin().lines() {
        let (answer, reply): (String, String) = serde_json::from_str(&line?)?;
        println!("{}", Answer::parse(&answer).is_ok_and(|answer| answer.accepts(&reply)));
    }
    Ok(())
}
