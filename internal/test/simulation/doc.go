// Package simulation holds only tests. They run the stream engine over the
// simulated fabric, on a fake clock, and hold it to its promise:
//
//   - A reader gets an exact prefix of what was written, and io.EOF only after
//     all of it.
//   - A connection that no fault touched delivers everything.
//   - Every blocked call returns.
//   - A listener serves again after a fault, and every resource comes back.
//
// A seed fixes the scenario and the fabric's delays, but not the order of
// goroutines, so a failure may take several runs to come again.
//
//	go test ./internal/test/simulation -run Seeds -seeds 100000 -timeout 1h
//	go test ./internal/test/simulation -run Seeds -seed 1234 -count 200
package simulation
