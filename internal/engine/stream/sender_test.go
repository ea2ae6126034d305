package stream

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/stats"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/loan"
	"github.com/rsock-go/rnet/rsock/credits"
)

func copiesOnPost(a *ibv.DeviceAttr)   { a.CopiesOnPost = true }
func completesEarly(a *ibv.DeviceAttr) { a.CompletesEarly = true }
func hidesFailures(a *ibv.DeviceAttr)  { a.HidesFailures = true }
func likeIWARP(a *ibv.DeviceAttr)      { a.CompletesEarly, a.HidesFailures = true, true }

// inline, buffered and chained are data with nothing else in its header.
func inline(n int) message   { return message{kind: msgData, length: n} }
func buffered(n int) message { return message{kind: msgData, length: n, signaled: true} }
func chained(n int) message  { return message{kind: msgData, length: n, chained: true} }

var (
	fin          = message{kind: msgFin, signaled: true}
	leadingProbe = message{kind: probe, signaled: true, chained: true}
	disconnected = message{kind: disconnect}
)

func TestSenderOpensAndCutsWritesIntoSegments(t *testing.T) {
	testSender(t, terms{}, func(tc *senderTest) {
		tc.advance()
		tc.wantIdle("nothing is owed")
		tc.open()
		tc.wantMessage("the opening carries the first limit", message{kind: msgOpen})
		tc.write(short)
		tc.wantMessage("a short message needs no completion", inline(short))
		tc.write(short + 1)
		tc.wantMessage("a buffer needs one to come back", buffered(short+1))
		tc.write(full + 1)
		tc.wantMessage("our segment is the smaller", chained(full), buffered(1))
		tc.complete()
		tc.wantBuffersOut("the completions free them", 0)
	})
	testSender(t, terms{segment: 256 + wire.HeaderSize}, func(tc *senderTest) {
		tc.write(300)
		tc.wantMessage("the peer's segment is the smaller", chained(256), buffered(44))
	})
	testSender(t, terms{segment: 256 + wire.HeaderSize, device: copiesOnPost}, func(tc *senderTest) {
		tc.write(300)
		tc.wantMessage("a device that copies takes a segment at a time, inline", inline(256))
	})
}

func TestSenderChainsAsFarAsItMay(t *testing.T) {
	testSender(t, terms{credits: 9}, func(tc *senderTest) {
		tc.write(5 * full)
		tc.wantMessage("four share a doorbell", chained(full), chained(full), chained(full), buffered(full))
		tc.write(5 * full)
		tc.wantMessage("a chain leaves two credits", chained(full), chained(full), buffered(full))
	})
	testSender(t, terms{}, func(tc *senderTest) {
		tc.writeBuffer = 2 * segment
		tc.write(3 * full)
		tc.wantMessage("the write buffer holds two", chained(full), buffered(full))
		tc.wantStall("both are in flight", &tc.qp.Counts.BufferStalls)
		tc.complete()
		tc.writeBuffer = 1
		tc.write(3 * full)
		tc.wantMessage("the smallest write buffer holds one", buffered(full))
	})
}

func TestSenderKeepsSlotsForUpdatesAndFin(t *testing.T) {
	// Of so short a queue, every second request is signaled.
	testSender(t, terms{srq: true, device: func(a *ibv.DeviceAttr) { a.MaxSendDepth = 7 }}, func(tc *senderTest) {
		both := message{kind: msgData, length: full, signaled: true, chained: true}
		tc.write(1)
		tc.write(4 * full)
		tc.wantMessage("a chain leaves three slots", inline(1), both, chained(full), buffered(full))
		tc.complete()
		tc.write(3 * full)
		tc.write(1)
		tc.wantMessage("the slots are back", chained(full), both, buffered(full), inline(1))
		tc.wantStall("data leaves three slots", &tc.qp.Counts.BufferStalls)
		tc.read(firstWindow)
		tc.wantMessage("an update may use them", leadingProbe, message{kind: msgUpdate, opened: firstWindow})
		tc.read(firstWindow)
		tc.wantIdle("but not the last")
		tc.finish(endFin)
		tc.wantMessage("FIN takes that, with no probe", message{kind: msgFin, opened: 2 * firstWindow, signaled: true})
	})
}

func TestSenderKeepsCreditsForFinAndTheirReturn(t *testing.T) {
	testSender(t, terms{credits: 4}, func(tc *senderTest) {
		half := tc.qp.Credits() / 2
		tc.write(1)
		tc.write(2)
		tc.wantMessage("two of four credits are for data", inline(1), inline(2))
		tc.wantStall("only the reserve is left", &tc.qp.Counts.CreditStalls)
		tc.hear(wire.Header{Credits: 1})
		tc.write(3)
		tc.wantMessage("a credit is back, and data returns ours", message{kind: msgData, length: 3, credits: 1})
		tc.read(firstWindow)
		tc.oweCredits(half - 1)
		tc.wantIdle("neither the window nor under half of the credits is worth the reserve")
		tc.oweCredits(half)
		tc.wantMessage("half of them are", message{kind: msgUpdate, credits: half, opened: firstWindow})
		tc.finish(endFin)
		tc.wantIdle("the last credit must return some")
		tc.hear(wire.Header{})
		tc.wantMessage("now it does", message{kind: msgFin, credits: 1, opened: firstWindow, signaled: true})
		tc.oweCredits(half)
		tc.wantIdle("no credit is left")
		require.ErrorContains(tc.t, tc.takeGrants(&wire.Header{Credits: 5}), "credits granted: 5")
	})
}

func TestSenderKeepsToTheWindow(t *testing.T) {
	for _, device := range []func(*ibv.DeviceAttr){nil, copiesOnPost} {
		testSender(t, terms{window: 10, device: device}, func(tc *senderTest) {
			tc.write(9)
			tc.wantMessage("a byte of room is left", inline(9))
			tc.write(9)
			tc.wantMessage("the last of the window is marked", message{kind: msgData, length: 1, flags: flagBlocked})
			tc.wantStall("the window is used up", &tc.qp.Counts.WindowStalls)
			tc.read(firstWindow)
			tc.wantMessage("an update needs no room, and is not marked", message{kind: msgUpdate, opened: firstWindow})
			tc.hear(wire.Header{Limit: 15})
			tc.hear(wire.Header{Limit: 12})
			tc.write(9)
			tc.wantMessage("the highest limit holds", message{kind: msgData, length: 5, flags: flagBlocked, credits: 2, opened: firstWindow})
			require.ErrorContains(tc.t, tc.takeGrants(&wire.Header{Limit: 2 * credits.MaxWindow}), "window offered")
		})
	}
}

func TestSenderSendsAnUpdateAloneOnlyWhenItIsDue(t *testing.T) {
	testSender(t, terms{}, func(tc *senderTest) {
		tc.counter.preamble = 1
		tc.read(10)
		tc.write(1)
		tc.write(2)
		tc.wantMessage("data carries the smallest step", message{kind: msgData, length: 1, opened: 10}, message{kind: msgData, length: 2, opened: 10})
		tc.read(firstWindow/2 - 1)
		tc.wantIdle("under half of the window is worth no message")
		tc.read(1)
		tc.wantMessage("half is", message{kind: msgUpdate, opened: 10 + firstWindow/2})
		tc.advance()
		tc.wantIdle("the peer has been told")
		require.Equal(tc.t, stats.Counters{UpdatesPiggybacked: 1, UpdatesAlone: 1, BytesSent: 2, SegmentsSent: 1}, tc.qp.Counts, "less the preamble")
	})
}

func TestSenderCoalescesBehindASignaledSend(t *testing.T) {
	testSender(t, terms{}, func(tc *senderTest) {
		tc.coalesce(1)
		tc.coalesce(2)
		tc.wantMessage("no completion is coming to wait for", inline(1), inline(2))
		tc.delay = true
		tc.coalesce(3)
		tc.wantMessage("with delay a short message asks for one", message{kind: msgData, length: 3, signaled: true})
		tc.coalesce(4)
		tc.coalesce(5)
		tc.advance()
		tc.wantIdle("later writes wait for it")
		tc.complete()
		tc.wantMessage("and then go as one", buffered(9))
		tc.coalesce(full - 1)
		tc.write(5)
		tc.wantMessage("any write joins them, and a full segment does not wait", buffered(full))
		tc.coalesce(1)
		tc.read(firstWindow)
		tc.wantMessage("they leave early to carry a limit", message{kind: msgData, length: 1, opened: firstWindow, signaled: true})
		tc.coalesce(2)
		tc.oweCredits(tc.qp.Credits() / 2)
		tc.wantMessage("or credits", message{kind: msgData, length: 2, credits: tc.qp.Credits() / 2, opened: firstWindow, signaled: true})
	})
	testSender(t, terms{window: full + 5}, func(tc *senderTest) {
		tc.write(full)
		tc.coalesce(9)
		tc.finish(endFin)
		tc.wantMessage("they keep to the window, and go before FIN", buffered(full), message{kind: msgData, length: 5, flags: flagBlocked, signaled: true}, fin)
	})
	testSender(t, terms{}, func(tc *senderTest) {
		tc.write(full)
		tc.coalesce(1)
		tc.qp.Fail(failure.ErrClosed)
		tc.finish(endFin)
		require.Zero(tc.t, tc.write(1))
		tc.wantMessage("nothing follows a failure", buffered(full), disconnected)
		tc.end()
		tc.wantBuffersOut("the end frees what was never posted", 1)
	})
}

func TestSenderProbesBeforeAControlMessageThatCouldHideData(t *testing.T) {
	testSender(t, terms{srq: true}, func(tc *senderTest) {
		tc.write(1)
		tc.read(firstWindow)
		tc.wantMessage("the update may find no receive", inline(1), leadingProbe, message{kind: msgUpdate, opened: firstWindow})
		tc.hear(wire.Header{Credits: 1})
		tc.read(firstWindow)
		tc.wantMessage("its credit has confirmed the data", message{kind: msgUpdate, credits: 1, opened: 2 * firstWindow})
	})
	testSender(t, terms{srq: true}, func(tc *senderTest) {
		tc.write(full)
		tc.finish(endFin)
		tc.wantMessage("signaled data has a completion of its own", buffered(full), fin)
	})
	testSender(t, terms{}, func(tc *senderTest) {
		tc.write(1)
		tc.finish(endFin)
		tc.wantMessage("without an SRQ every credit is sure of a receive", inline(1), fin)
	})
}

func TestSenderCarriesRetractionsAndAnswersThem(t *testing.T) {
	testSender(t, terms{}, func(tc *senderTest) {
		tc.takeRetraction(10)
		tc.advance()
		tc.wantMessage("the answer does not wait for data", message{kind: msgUpdate, flags: flagRetracted})
		tc.write(20)
		tc.wantMessage("the lower limit holds", message{kind: msgData, length: 10, flags: flagBlocked})
		tc.incoming.Retract(firstWindow - 100)
		tc.incoming.size, tc.flagsOwed = firstWindow-100, flagRetract
		tc.advance()
		tc.wantMessage("our own goes with its limit", message{kind: msgUpdate, flags: flagRetract, opened: -100})
	})
	testSender(t, terms{}, func(tc *senderTest) {
		tc.write(full)
		tc.coalesce(5)
		tc.takeRetraction(1)
		tc.advance()
		tc.wantMessage("accepted bytes still go, and answer", buffered(full), message{kind: msgData, length: 5, flags: flagBlocked | flagRetracted, signaled: true})
		tc.wantStall("no others do", &tc.qp.Counts.WindowStalls)
	})
}

func TestSenderAllowsThePeerUpdatesForWhatItHasSent(t *testing.T) {
	testSender(t, terms{}, func(tc *senderTest) {
		wantAllowed := func(why string, n int) {
			tc.t.Helper()
			for range n {
				require.NoError(tc.t, tc.takeUpdate(0), why)
			}
			require.ErrorContains(tc.t, tc.takeUpdate(0), "flood", why)
			tc.updatesAllowed = 0
		}
		wantAllowed("at first", 256)
		tc.open()
		wantAllowed("one for a message's credit", 1)
		tc.write(2*256 + 255)
		wantAllowed("one more for data, and for each 256 bytes", 4)
		tc.takeRetraction(1 << 10)
		tc.advance()
		tc.write(1)
		require.NoError(tc.t, tc.takeUpdate(flagRetract))
		require.ErrorContains(tc.t, tc.takeUpdate(flagRetract), "flood", "a retraction counts twice, and its answer earns nothing")
		tc.wantMessage("all that earned them", message{kind: msgOpen}, buffered(767), message{kind: msgUpdate, flags: flagRetracted}, inline(1))
	})
}

func TestSenderGoesOnWithUpdatesAfterFin(t *testing.T) {
	testSender(t, terms{}, func(tc *senderTest) {
		tc.finish(endFin)
		tc.wantMessage("FIN is signaled", fin)
		tc.complete()
		tc.finish(endFin)
		tc.wantIdle("it goes once, and a half-close does not disconnect")
		tc.read(firstWindow)
		tc.wantMessage("the other direction goes on", message{kind: msgUpdate, opened: firstWindow})
		tc.close(endReset)
		tc.wantMessage("FIN has confirmed everything", disconnected)
	})
	testSender(t, terms{device: hidesFailures}, func(tc *senderTest) {
		tc.finish(endFin)
		tc.close(endFin)
		tc.wantMessage("the close waits for FIN", fin)
		tc.complete()
		tc.wantMessage("it needs a message of its own", message{kind: msgUpdate, flags: flagClosed, signaled: true})
		tc.complete()
		tc.wantMessage("which has arrived", disconnected)
	})
}

func TestSenderDisconnectsOnceItsEndHasArrived(t *testing.T) {
	loneProbe := message{kind: probe, signaled: true}
	closedFin, closedUpdate := message{kind: msgFin, flags: flagClosed, signaled: true}, message{kind: msgUpdate, flags: flagClosed, signaled: true}
	for name, test := range map[string]struct {
		device func(*ibv.DeviceAttr)
		how    ending
		// Each of last waits for the completion of the one before.
		last        []message
		needsCredit bool
	}{
		"FIN":                            {nil, endFin, []message{fin}, false},
		"FIN without acknowledgements":   {completesEarly, endFin, []message{fin}, true},
		"FIN without failure reports":    {hidesFailures, endFin, []message{closedFin}, false},
		"FIN like iWARP":                 {likeIWARP, endFin, []message{closedFin}, true},
		"reset":                          {nil, endReset, []message{loneProbe}, false},
		"reset without acknowledgements": {completesEarly, endReset, []message{closedUpdate}, true},
		"reset without failure reports":  {hidesFailures, endReset, []message{loneProbe, closedUpdate}, false},
		"reset like iWARP":               {likeIWARP, endReset, []message{closedUpdate}, true},
	} {
		t.Run(name, func(t *testing.T) {
			testSender(t, terms{device: test.device}, func(tc *senderTest) {
				tc.write(1)
				tc.wantMessage("some data is unconfirmed", inline(1))
				tc.close(test.how)
				for _, last := range test.last {
					tc.wantMessage("the disconnect waits for this", last)
					tc.complete()
				}
				require.Equal(tc.t, test.needsCredit, tc.unconfirmed())
				if test.needsCredit {
					tc.hear(wire.Header{Credits: 1})
					require.False(tc.t, tc.unconfirmed())
					tc.wantIdle("that credit was only the data's")
					tc.hear(wire.Header{Credits: 1})
				}
				tc.wantMessage("the last message has arrived", disconnected)
			})
		})
	}
	testSender(t, terms{device: completesEarly}, func(tc *senderTest) {
		tc.close(endReset)
		tc.complete()
		tc.wantMessage("a reset with no data to confirm needs no answer", loneProbe, disconnected)
	})
}

func TestSenderDoesNotDisconnectAheadOfAnUpdateThatSaysItHasClosed(t *testing.T) {
	testSender(t, terms{device: likeIWARP}, func(tc *senderTest) {
		tc.finish(endFin)
		tc.complete()
		tc.close(endFin)
		tc.wantMessage("the close waits for FIN's credit", fin)
		tc.oweCredits(tc.qp.Credits() / 2)
		tc.wantMessage("an ordinary update takes the flag along",
			message{kind: msgUpdate, flags: flagClosed, credits: tc.qp.Credits() / 2, signaled: true})
		tc.hear(wire.Header{Credits: 1})
		tc.wantIdle("a disconnect could still flush that update")
		tc.complete()
		tc.wantMessage("it has left the send queue", disconnected)
	})
}

func TestSenderWaitsForACreditToSayThatItHasClosed(t *testing.T) {
	closed := message{kind: msgUpdate, flags: flagClosed, credits: 1, signaled: true}
	testSender(t, terms{credits: 4, device: hidesFailures}, func(tc *senderTest) {
		tc.write(1)
		tc.write(1)
		tc.finish(endFin)
		tc.close(endFin)
		tc.complete()
		tc.wantMessage("a half-close has left one credit", inline(1), inline(1), fin)
		tc.hear(wire.Header{})
		tc.wantMessage("which may go once it returns another", closed)
	})
	testSender(t, terms{credits: 4, device: completesEarly}, func(tc *senderTest) {
		tc.write(1)
		tc.write(1)
		tc.oweCredits(tc.qp.Credits() / 2)
		tc.close(endReset)
		tc.wantMessage("an update has left one credit", inline(1), inline(1), message{kind: msgUpdate, credits: tc.qp.Credits() / 2})
		tc.hear(wire.Header{})
		tc.wantMessage("which may go once it returns another", closed)
	})
}

func TestSenderConfirmsAnArrivalOnlyWhereTheDeviceDoesNot(t *testing.T) {
	testSender(t, terms{device: completesEarly}, func(tc *senderTest) {
		tc.confirmArrival()
		tc.hear(wire.Header{})
		tc.advance()
		tc.wantMessage("the credit goes back at once, and once", message{kind: msgUpdate, credits: 1})
	})
	testSender(t, terms{device: hidesFailures}, func(tc *senderTest) {
		tc.confirmArrival()
		tc.hear(wire.Header{})
		tc.wantIdle("the peer has its completion")
	})
}

func TestSenderSpendsNothingOnMemoryThatFaults(t *testing.T) {
	wantFault := func(tc *senderTest, n int, coalesce bool) {
		tc.t.Helper()
		n, ok := tc.accept(unmapped(n), coalesce)
		require.False(tc.t, ok)
		require.Zero(tc.t, n)
	}
	for _, device := range []func(*ibv.DeviceAttr){nil, copiesOnPost} {
		testSender(t, terms{credits: 4, window: full, device: device}, func(tc *senderTest) {
			tc.hear(wire.Header{})
			tc.read(7)
			wantFault(tc, short, false)
			wantFault(tc, full, false)
			tc.wantBuffersOut("none is lost", 0)
			tc.write(full)
			tc.wantMessage("the room is there still, and the peer is owed as much",
				message{kind: msgData, length: full, flags: flagBlocked, credits: 1, opened: 7, signaled: device == nil})
		})
	}
	testSender(t, terms{}, func(tc *senderTest) {
		tc.write(full)
		wantFault(tc, 1, true)
		tc.complete()
		tc.wantMessage("a fault starts no message", buffered(full))
		tc.write(full)
		tc.coalesce(2)
		wantFault(tc, 1, true)
		tc.complete()
		tc.wantMessage("and spoils none", buffered(full), buffered(2))
	})
}

func TestSenderQueuesForABuffer(t *testing.T) {
	testSender(t, terms{}, func(tc *senderTest) {
		var others []*buffers.Buffer
		for b := tc.pool().Take(); b != nil; b = tc.pool().Take() {
			others = append(others, b)
		}
		freeOne := func() {
			tc.pool().Put(others[0])
			others = others[1:]
			tc.wait(0)
		}
		tc.wantStall("other writers hold them all", &tc.qp.Counts.BufferStalls)
		tc.write(short)
		tc.wantMessage("a short message needs none", inline(short))
		tc.wait(time.Second)
		tc.write(full)
		tc.wantMessage("bytes trickle once the pool is stuck", inline(short))

		for _, tc.writerWaits = range []bool{false, true} {
			freeOne()
			others = append(others, tc.pool().Take())
			tc.write(full)
			tc.write(full)
			freeOne()
			require.Equal(tc.t, tc.writerWaits, tc.offered != nil, "only a writer that waits keeps the offer")
			tc.endWrite()
			tc.wantBuffersOut("an offer that is not used goes back", len(others))
			others = append(others, tc.pool().Take())
		}
		tc.wantStall("it queues again", &tc.qp.Counts.BufferStalls)
		freeOne()
		tc.write(2 * full)
		tc.write(full)
		tc.wantMessage("the one buffer that it was offered", buffered(full))
		require.False(tc.t, tc.queued, "one that holds a buffer waits for its own")
		tc.complete()
		tc.pool().Take()
		tc.delay = true
		tc.write(1)
		tc.coalesce(2)
		tc.wantMessage("without a buffer nothing coalesces", message{kind: msgData, length: 1, signaled: true}, message{kind: msgData, length: 2, signaled: true})
		require.False(tc.t, tc.queued, "and that is no reason to queue")
	})
}

func TestSenderPostsALoanWhereItLies(t *testing.T) {
	borrow := func(tc *senderTest, want int) piece {
		tc.t.Helper()
		p, ok := tc.lend(loan.Usual)
		require.True(tc.t, ok)
		require.Len(tc.t, p.data, want)
		copy(p.data, bytesAt(tc.written, want))
		return p
	}
	testSender(t, terms{window: 2*full + 500}, func(tc *senderTest) {
		p := borrow(tc, full)
		require.False(tc.t, tc.sendLent(p, short), "a short message is better inline")
		tc.freeLent(p)
		tc.wantBuffersOut("the loan is back", 0)
		tc.write(full)
		tc.coalesce(100)
		require.True(tc.t, tc.sendLent(borrow(tc, full), full))
		tc.wantMessage("the loan follows the bytes before it", buffered(full), buffered(100), buffered(full))
		p = borrow(tc, 400)
		tc.takeRetraction(2*full + 499)
		require.False(tc.t, tc.sendLent(p, 400), "some of the room has gone meanwhile")
		tc.freeLent(p)
		tc.takeRetraction(0)
		_, ok := tc.lend(loan.Usual)
		require.False(tc.t, ok, "a loan waits as a write does")
	})
	testSender(t, terms{}, func(tc *senderTest) {
		p := borrow(tc, full)
		for ; p.buffer != nil; p = borrow(tc, full) {
			defer tc.freeLent(p)
		}
		tc.wantBuffersOut("past their share, loans are ordinary memory", tc.qp.Sizes().SendBuffers/4)
		require.False(tc.t, tc.sendLent(p, full), "which cannot be posted")
	})
	testSender(t, terms{device: copiesOnPost}, func(tc *senderTest) {
		require.Nil(tc.t, borrow(tc, full).buffer, "a device that copies needs no registered memory")
	})
}
