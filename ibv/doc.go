// Package ibv is the contract between RDMA programs and the devices under them.
//
// Three providers meet it: ibv/rdmacore drives real adapters, ibv/shm is a
// software device between two processes, and ibv/ibvtest is a strict simulated
// fabric. Programs ask a [Device] for its [DeviceAttr], never for its kind.
//
// The core is what a byte stream needs: a connection manager ([Provider],
// [Listener], [Endpoint]) and reliable-connected SEND and RECV ([PD], [MR],
// [CQ], [SRQ], [QP]). The rest of RDMA comes as optional interfaces, found by
// type assertion: [DeviceOpener], [PortTables], [ManualPD], [RegisteringPD],
// [QueryableQP], [OneSidedQP], [ResizableCQ] and [BlockingCQ].
//
// # Rules for every provider
//
// Methods are safe for concurrent use, with these exceptions. One goroutine at
// a time may post to a given send queue, post to a given receive queue, call
// Poll or Arm on a given CQ, or call Wait on it. No call on an object may
// overlap or follow its Close, other than a blocked [CQ.Wait],
// [Listener.Accept] or a second Close, which is harmless.
//
// Objects are closed before those they were made from: a QP before its
// endpoint, CQ and SRQ; QPs, SRQs and MRs before their PD; all before the last
// [Device.Release].
//
// Event handlers run on a goroutine of the provider, never inside a call that
// the program made. They must not block or call the provider. One may still be
// running, or about to, when its object's Close returns.
//
// Posting, polling and arming allocate nothing in the steady state, and keep
// no reference to the slices of requests that they are given.
package ibv
