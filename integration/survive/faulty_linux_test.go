package survive

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// A dialResult has the fields of rnet doctor's.
type dialResult struct {
	Transport string
	Reason    rnet.Reason
	Why       string
}

// largePacketsDropped dials the address on rd0, since rnet doctor has no FabricAddr.
// Each dial has a process of its own, which has not checked that pair of ports before.
func largePacketsDropped(g *guest) {
	if g.Host == server {
		g.addFilter()
		go echoAll(g.listen(os.Getenv("RDMA_IP")))
		g.Hear("sound")
		g.dropRoCE("udp length gt 1000")
		g.Tell("dropping", "")
		g.Hear("dialed")
		g.Hear("examined")
		return
	}
	address := g.Hear("address")
	sound := g.dialInChild(address)
	require.Equal(g, pathTransport().String(), sound.Transport, "before any drop: %+v", sound)
	g.Tell("sound", "")
	g.Hear("dropping")
	g.expectFaulty("a dial", g.dialInChild(address))
	g.Tell("dialed", "")

	// The doctor gives a new host 300 ms to answer, which an emulated one may need.
	found := g.doctor(address)
	for tries := 1; found.Reason == rnet.ReasonUnanswered && tries < 3; tries++ {
		g.report("large packets dropped: rnet doctor is run again after %+v", found)
		found = g.doctor(address)
	}
	g.expectFaulty("rnet doctor", found)
	g.Tell("examined", "")
}

func (g *guest) expectFaulty(who string, got dialResult) {
	g.Helper()
	g.report("large packets dropped: %s gets %s, reason %q: %s", who, got.Transport, got.Reason, got.Why)
	if !rehearsal {
		assert.Equal(g, "tcp", got.Transport, who)
		assert.Equal(g, rnet.ReasonFaulty, got.Reason, who)
	}
}

func (g *guest) dialInChild(address string) dialResult {
	g.Helper()
	process := g.startChild("dial", address)
	result, err := child.Receive[dialResult](process.Channel)
	require.NoError(g, errors.Join(err, process.Close()), "the child's own line says why; it had %+v", result)
	return result
}

// dialOnce says what a dial gets, and checks an echo.
func dialOnce(address string) error {
	conn, err := (&rnet.Dialer{Timeout: patience, NegotiationTimeout: 4 * time.Second}).Dial("tcp", address)
	if err != nil {
		return err
	}
	result := dialResult{Transport: rnet.TransportOf(conn).String()}
	if why, ok := errors.AsType[*rnet.FallbackError](rnet.FallbackReason(conn)); ok {
		result.Reason, result.Why = why.Reason(), why.Error()
	}
	return errors.Join(child.Send(child.Parent(), result), conn.SetDeadline(time.Now().Add(patience/2)), echo(conn, testbed.Bytes(1, 256<<10)), conn.Close())
}

func (g *guest) doctor(address string) dialResult {
	g.Helper()
	doctor := exec.CommandContext(g.Context(), "rnet", "doctor", "-json", address)
	doctor.Stderr = os.Stderr
	output, err := doctor.Output()
	require.NoError(g, err, "%s", output)
	var report struct{ Dial dialResult }
	require.NoError(g, json.Unmarshal(output, &report), "%s", output)
	return report.Dial
}
