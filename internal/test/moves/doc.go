// Package moves holds only tests. They run connections of network tcp over a
// simulated TCP and the simulated fabric, on a fake clock, while either carrier
// fails, falls silent and returns:
//
//   - A reader gets an exact prefix of what was written, and io.EOF only after
//     all of it.
//   - While one carrier lives and nobody exits or resets, every byte arrives and
//     no call fails.
//   - No byte waits for over 2 s while one carrier works, or for 100 ms after a
//     failure that its sender has heard of.
//   - Every blocked call returns, and every resource comes back.
//
// A seed fixes the scenario and the delays, but not the order of goroutines, so
// a failure may take several runs to come again.
//
//	go test ./internal/test/moves -seeds 100000 -timeout 1h
//	go test ./internal/test/moves -seed 1234 -count 200
package moves
