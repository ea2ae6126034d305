// Package rsock is a byte stream, with the behaviour of TCP, over any device
// that meets the ibv contract.
//
// Most programs want package rnet, which adds names, the choice of transport
// and the fall back to TCP. Use rsock to run the stream on a provider of your
// own choosing, such as the simulated fabric of ibv/ibvtest, or under limits
// of your own.
//
// A [Stack] holds what the connections of one provider share: registered
// memory, completion queues and their budget. docs/architecture.md describes
// the engine, and docs/protocol.md what it sends.
package rsock
