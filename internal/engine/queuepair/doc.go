// Package queuepair runs the life of a queue pair (QP): admission to its device,
// set-up, posting, completions and teardown. It moves messages without reading
// them, and tells an [Owner] what happens.
//
// One lock, the owner's, guards a [QueuePair] and its owner together. Methods
// expect it held unless they say otherwise. Lock order, outermost first:
//
//	a poller's token, QueuePair.querying
//	the owner's lock
//	the locks of package buffers' queues
//	device.mu
//	the locks of package buffers' pools
//
// Devices.mu is never held while taking one of the first two.
package queuepair
