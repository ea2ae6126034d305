package survive

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

// returnLimit is how long a connection may be off RDMA while a link works.
const returnLimit = 10 * time.Second

type kind string

const removal, linkDown, silence kind = "device removal", "link down", "silent outage"

// A reach is the links that a fault hits. A single one is that with the most connections.
type reach string

const oneLink, bothLinks reach = "one link", "both links"

// bothGuests makes an outage silent both ways. At one guest, only what arrives there is dropped.
const bothGuests = 0

type fault struct {
	kind  kind
	reach reach
	host  int
	// length is the least that it lasts. It also lasts until the traffic has found another way.
	length time.Duration
}

func (f fault) String() string {
	return fmt.Sprintf("%s, %s, at %s", f.kind, f.reach, map[int]string{bothGuests: "both guests", client: "the client", server: "the server"}[f.host])
}

// A queue pair outlives a silence of less than seven seconds.
var schedule = []fault{
	{silence, bothLinks, server, time.Second},
	{removal, oneLink, server, 0},
	{removal, bothLinks, client, 0},
	{linkDown, oneLink, client, 0},
	{linkDown, bothLinks, server, 0},
	{silence, oneLink, client, 0},
	{removal, bothLinks, server, 0},
	{removal, oneLink, client, 0},
	{silence, bothLinks, client, 9 * time.Second},
	{linkDown, oneLink, server, 0},
	{linkDown, bothLinks, client, 0},
	{silence, oneLink, server, 0},
	{silence, bothLinks, bothGuests, time.Minute},
	{removal, oneLink, server, 0},
	{linkDown, bothLinks, server, 3 * time.Second},
	{silence, bothLinks, client, time.Second},
	{linkDown, oneLink, client, 0},
	{removal, bothLinks, client, 3 * time.Second},
	{silence, oneLink, bothGuests, 0},
	{removal, bothLinks, server, 0},
}

// An outcome is how traffic fared. pause is the longest exchange, detour the time
// until all took another way, and back the time until all were on RDMA. Those two run
// from the last command of the fault and of the repair, and are up to a poll too long.
type outcome struct{ pause, detour, back time.Duration }

func (o outcome) String() string {
	return fmt.Sprintf("pause %v, on another way after %v, on RDMA %v after the repair", rounded(o.pause), rounded(o.detour), rounded(o.back))
}

func faults(g *guest) {
	g.addFilter()
	t := g.startTraffic()
	t.takePause()
	t.keepUp(time.Now().Add(2 * time.Second))
	calm := t.takePause()
	outcomes := map[string][]outcome{}
	if g.Host == client {
		defer func() { // after a failure too
			g.report("no fault: longest exchange %v", rounded(calm))
			for _, class := range slices.Sorted(maps.Keys(outcomes)) {
				var worst outcome
				for _, o := range outcomes[class] {
					worst = outcome{max(worst.pause, o.pause), max(worst.detour, o.detour), max(worst.back, o.back)}
				}
				g.report("%s, worst of %d: %v", class, len(outcomes[class]), worst)
			}
		}()
	}
	for i, f := range schedule {
		g.Logf("fault %d of %d: %v", i+1, len(schedule), f)
		class := fmt.Sprintf("%s, %s", f.kind, f.reach)
		if f.length >= time.Minute {
			class += ", for a minute"
		}
		o := t.endure(f)
		outcomes[class] = append(outcomes[class], o)
	}
	t.finish()
}

// endure takes the traffic through a fault and its repair.
func (t *traffic) endure(f fault) (o outcome) {
	g := t.g
	g.Helper()
	hit := links
	if f.reach == oneLink {
		hit = []link{t.busiestLink()}
	}
	g.journal.take()
	g.Meet("ready")
	t.takePause()
	start, repair := time.Now(), func() {}
	if f.host == g.Host || f.host == bothGuests {
		repair = g.inflict(f.kind, hit)
	}
	g.Meet("inflicted")
	inflicted := time.Now()
	if rehearsal {
		f.length /= 60
	}
	if f.reach == bothLinks {
		o.detour, _ = t.awaitAll(fmt.Sprintf("go on over TCP during %v", f), onTCP)
	} else {
		o.detour = t.awaitReturn(fmt.Sprintf("leave %s for the other link during %v", hit[0].device, f), func(before, now state) bool {
			return onPath(before, now) && now.Device != hit[0].device
		})
	}
	g.Meet("detoured")
	t.keepUp(inflicted.Add(f.length))
	t.awaitAll(fmt.Sprintf("be flowing at the end of %v", f), flowing)
	g.Meet("endured")
	repair()
	g.Meet("repaired")
	o.back = t.awaitReturn(fmt.Sprintf("return to RDMA after %v", f), onPath)
	o.detour, o.back = g.longer(o.detour), g.longer(o.back)
	if o.pause = t.takePause(); g.Host == client {
		g.Logf("%v; the commands took %v and all of it %v; now on %v", o, rounded(inflicted.Sub(start)), rounded(time.Since(start)), t.byDevice())
	}
	return o
}

// awaitReturn fails a late return and goes on, since later faults may show more.
func (t *traffic) awaitReturn(what string, met condition) time.Duration {
	t.g.Helper()
	took, late := t.awaitAll(what, met)
	if late != "" {
		t.g.Errorf("it took %v for every connection to %s. After %v:\n%sthe library's log:\n%s", rounded(took), what, returnLimit, late, t.g.journal.take())
	}
	return took
}

// longer returns the longer of the two guests' times.
func (g *guest) longer(own time.Duration) time.Duration {
	g.Helper()
	g.Tell("time", own.String())
	other, err := time.ParseDuration(g.Hear("time"))
	require.NoError(g, err)
	return max(own, other)
}

// busiestLink is the client's choice in both guests.
func (t *traffic) busiestLink() link {
	if t.g.Host == server {
		index, err := strconv.Atoi(t.g.Hear("link"))
		require.NoError(t.g, err)
		return links[index]
	}
	index := 0
	if counts := t.byDevice(); counts[links[1].device] > counts[links[0].device] {
		index = 1
	}
	t.g.Tell("link", strconv.Itoa(index))
	return links[index]
}

func (g *guest) inflict(k kind, hit []link) (repair func()) {
	g.Helper()
	if rehearsal {
		breakSHM()
		if len(hit) == len(links) {
			stop := repeat.Every(time.Millisecond, func() bool { breakSHM(); return true })
			g.Cleanup(stop)
			return stop
		}
	}
	var names []string
	var repairs []func()
	for _, l := range hit {
		switch names = append(names, l.name); k {
		case removal:
			repairs = append(repairs, g.change(l.removeDevice(), l.addDevice()))
		case linkDown:
			// Soft-RoCE makes no connection on a device whose interface has been down.
			repairs = append(repairs, g.change("ip link set "+l.name+" down", "ip link set "+l.name+" up", l.removeDevice(), l.addDevice()))
		}
	}
	if k == silence {
		return g.dropRoCE("iifname { " + strings.Join(names, " , ") + " }")
	}
	return func() {
		for _, repair := range repairs {
			repair()
		}
	}
}

// managementCut takes TCP's link away. The outage that follows shows that the TCP connections live.
func managementCut(g *guest) {
	length := 10 * time.Second
	if rehearsal {
		length /= 10
	}
	g.addFilter()
	t := g.startTraffic()
	t.takePause()
	restore := func() {}
	if g.Host == server {
		restore = g.change("ip link set mgmt down", "ip link set mgmt up")
	}
	g.Meet("cut")
	for range 5 {
		next := time.Now().Add(length / 5)
		t.awaitAll("go on while mgmt is down", flowing)
		t.keepUp(next)
	}
	g.Meet("endured")
	restore()
	g.Meet("repaired")
	pause := t.takePause()
	o := t.endure(fault{silence, bothLinks, server, 0})
	if g.Host == client {
		g.report("mgmt down for %v: pause %v; in a silent outage after it: %v", length, rounded(pause), o)
	}
	t.finish()
}

func spread(g *guest) {
	t := g.startTraffic()
	start := time.Now()
	t.await("connections on both devices", func() bool { return rehearsal || len(t.byDevice()) == len(links) })
	took := time.Since(start)
	t.keepUp(time.Now().Add(2 * time.Second))
	t.awaitAll("be on its path after spreading", onPath)
	counts := t.byDevice()
	g.report("guest %d used both devices %v after the start, and 2 s later had %v", g.Host, rounded(took), counts)
	assert.True(g, rehearsal || len(counts) == len(links), "a device has lost all its connections:\n%v", t)
	g.Meet("counted")
	t.finish()
}
