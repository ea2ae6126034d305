//go:build linux

package conformance

import (
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

// A behaviour is one thing that programs assume, checked on every network
// without a trait in except.
type behaviour struct {
	check  func(*testing.T, *testbed.Network)
	except testbed.Trait
	// idles marks a check that mostly waits, so its networks run at once.
	idles bool
}

func run(t *testing.T, table []behaviour) {
	for _, b := range table {
		name := runtime.FuncForPC(reflect.ValueOf(b.check).Pointer()).Name()
		t.Run(name[strings.LastIndex(name, ".")+1:], func(t *testing.T) {
			if b.idles {
				testbed.RunAtOnce(t, b.except|testbed.DataOnly, b.check)
			} else {
				testbed.Run(t, b.except|testbed.DataOnly, b.check)
			}
		})
	}
}

func TestBehaviour(t *testing.T) {
	run(t, []behaviour{
		{check: eofIsBare},
		{check: timeoutsAreTemporary},
		{check: tlsSurvivesATimeout},
		{check: fatalErrorIsPermanent},
		{check: dialIsRefused},
		{check: dialObeysItsContext},
		{check: portInUse},
		{check: everyCallFailsAfterClose},

		{check: expiredDeadlineBeatsWaitingData},
		{check: deadlineReachesBlockedRead},
		{check: deadlineReachesBlockedWrite},
		{check: deadlineCanBeLifted},
		{check: interruptedReadsLoseNothing},
		{check: timedOutWriteCountsExactly},
		{check: settersSucceedAfterPeerLeft},

		{check: readReturnsWhatIsThere},
		{check: emptyWriteSendsNothing},
		{check: concurrentWritesDoNotInterleave},
		{check: concurrentReadsShareTheStream},
		{check: readWorksWhileWriteIsBlocked},
		{check: buffersAreLeftAloneAfterReturn},
		{check: receivedBytesOutliveAFailedWrite},
		{check: smallWritesNeedNoFlush},
		{check: readFromHoldsNothingBack},
		{check: writeToHoldsNothingBack},
		{check: blockedCopiesStarveNobody},

		{check: closeFreesBlockedCalls},
		{check: closeFreesAccept},
		{check: closeDoesNotWaitForStoppedPeer, except: testbed.Simulated},
		{check: closeDoesNotWaitForDeadPeer, except: testbed.Simulated},
		{check: writingGoesOnAfterPeersCloseWrite},
		{check: writingFailsAfterPeersClose},
		{check: writeCloseExitDeliversAll, except: testbed.Simulated},
		{check: listenerCloseResetsOnlyTheUnaccepted},
		{check: listenerCloseFreesThePort},

		{check: dialWritesBeforeAccept},
		// The kernel's bound is a setting of the host.
		{check: backlogIsBounded, except: testbed.Kernel | testbed.Anchored},
		{check: badHandshakesStayOutOfAccept, except: testbed.Kernel | testbed.Switched},
		{check: abandonedDialsStayOutOfAccept},
		{check: addressesMirrorEachOther},
		{check: wildcardServesBothFamilies, except: testbed.IPv4Only},
		{check: noWayPastTheConn, except: testbed.Kernel},
	})
}

func TestTCPConnMethods(t *testing.T) {
	run(t, []behaviour{
		{check: closeReadEndsOnlyReading},
		{check: closeWriteFreesBlockedWrite},
		{check: copiesCountAndReportErrors},
		{check: vectoredWriteKeepsOrder},
		{check: delayedWritesStillArrive},
		// Only a simulated fabric can hold sends in flight, and iWARP completes them regardless.
		{check: noDelayDecidesWhetherWritesCoalesce, except: testbed.Kernel | testbed.Anchored | testbed.Shared | testbed.Adapter | testbed.IWARP},
		{check: writeBufferBoundsBytesInFlight, except: testbed.Kernel | testbed.Anchored | testbed.Shared | testbed.Adapter | testbed.IWARP},
		{check: keepAliveSparesAnIdlePeer, idles: true},
		{check: keepAliveFindsAVanishedHost, idles: true, except: testbed.Kernel | testbed.Anchored | testbed.Shared | testbed.Adapter},
		{check: lingerDecidesHowCloseEnds},
		{check: closeWithUnreadBytesResets},
		{check: smallBuffersHoldLittle},
		// The kernel caps a buffer by a setting of the host.
		{check: largeReadBufferHoldsMore, except: testbed.Kernel},
		{check: listenerDeadline},
	})
}

func TestDescriptor(t *testing.T) {
	// Where paths keep failing, File may too. The seeds of package moves cover that.
	const bare, unsteady = testbed.Bare, testbed.Bare | testbed.Variant
	run(t, []behaviour{
		{check: lookTellsADeadConnection, except: bare},
		{check: lookLeavesAHealthyConnectionAlone, except: unsteady},
		{check: rawCallsCarryTheStream, except: bare},
		{check: rawReadWaitsForMoreThanItPeeked, except: bare},
		{check: rawFunctionsMayBlock, except: bare},
		{check: rawCallsObeyDeadlinesAndClose, except: bare},
		{check: timedOutRawWriteLosesNothing, except: bare},
		{check: controlReachesTheSocket, except: bare},
		{check: eventLoopKeepsTheNumber, except: unsteady},
		{check: eventLoopCopiesTheDescriptor, except: unsteady},
		{check: childContinuesTheStream, except: unsteady},
		{check: fileLeavesTheConnectionWorking, except: unsteady},
		{check: fileAfterThePeersEnd, except: unsteady},
		{check: bothEndsTakeTheirFiles, except: unsteady},
	})
}

func TestNothingIsLost(t *testing.T) {
	run(t, []behaviour{
		{check: fileCopyResumesAfterADeadline, except: testbed.Variant},
		// The kernel's copy drops them.
		{check: copyOutKeepsWhatWasNotTaken, except: testbed.Kernel | testbed.Variant},
		{check: failedCopyOutLeavesNothingUnread},
		{check: copiesPassThroughEveryKind},
		{check: copiesResumeAfterManyDeadlines, except: testbed.Kernel},
		{check: copiesGoOnAfterFile, except: testbed.Kernel | testbed.Bare | testbed.Variant},
		{check: copyToAFullFileKeepsTheRest, except: testbed.Kernel | testbed.Variant},
		{check: copyEndsWithAFileThatShrinks, except: testbed.Kernel | testbed.Variant},
		{check: copyTakesAFailedReadOfMinusOne, except: testbed.Variant},
		{check: copyToASocketResumesAfterADeadline, except: testbed.Kernel | testbed.Variant},
		{check: waitingCopiesHoldUpNoOtherCall, except: testbed.Kernel | testbed.Variant},
		{check: writeFromMemoryThatFaults},
		{check: readIntoMemoryThatFaults},
		{check: resetsUnwrapByHand},
		// Over any distance the bytes may still be on their way, on TCP too.
		{check: closeSeesBytesThatJustArrived, except: testbed.Distant},
		{check: bothEndsWriteBeforeReading},
		{check: droppedConnectionIsClosed},
		{check: blockedCallKeepsItsConnection, except: testbed.Variant},
	})
}

// TestKnownFaults covers what users of other RDMA socket libraries have met.
func TestKnownFaults(t *testing.T) {
	run(t, []behaviour{
		{check: closeReturnsThoughPeerNeverReads},
		{check: manyDialsNeedNoAccept},
		{check: shortReadsStrandNothing},
		{check: blockedWriterLeavesReaderItsWakeup},
		{check: unreadOneByteWritesDoNotBlock},
		{check: listenerCloseRacesWithAccept},
		{check: addressesOutliveThePeer},
		{check: lastResponseSurvivesAnUpload},
	})
}
