// Package conformance holds the tests that every kind of connection passes,
// kernel TCP included. Where a case and TCP disagree, the case is wrong.
package conformance
