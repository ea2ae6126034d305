//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// sequenceMask covers QP and packet sequence numbers, which have 24 bits.
const sequenceMask = 1<<24 - 1

type manualQP struct {
	*queuePair
	port uint8
}

var _ ibv.ManualPD = (*protectionDomain)(nil)

func (pd *protectionDomain) CreateQP(cfg ibv.QPConfig) (ibv.ManualQP, error) {
	if d := pd.device; d.iWARP {
		return nil, fmt.Errorf("%s is iWARP, which connects only through the connection manager: %w", d.attr.Name, errors.ErrUnsupported)
	}
	q, err := pd.createQP(cfg, nil)
	if err != nil {
		return nil, err
	}
	return &manualQP{queuePair: q}, nil
}

func (q *manualQP) Init(a ibv.InitAttr) error {
	if err := errors.Join(q.device.checkPort(a.Port), check.Range("partition key index", a.PKeyIndex, 0, math.MaxUint16)); err != nil {
		return err
	}
	err := q.modify(&abi.QPAttr{
		State: abi.IBV_QPS_INIT, Port: uint8(a.Port), PKeyIndex: uint16(a.PKeyIndex),
		Access: accessFlags(a.Access &^ ibv.AccessLocalWrite),
	}, abi.IBV_QP_STATE|abi.IBV_QP_PORT|abi.IBV_QP_PKEY_INDEX|abi.IBV_QP_ACCESS_FLAGS)
	if err == nil {
		q.port = uint8(a.Port)
	}
	return err
}

func (q *manualQP) ReadyToReceive(a ibv.ReceiveAttr) error {
	mtu, err := mtuCode(a.MTU)
	if err = errors.Join(err,
		check.Range("GID index", a.GIDIndex, 0, math.MaxUint8),
		check.Range("service level", int(a.ServiceLevel), 0, 15),
		check.Range("QP number", int(a.QP), 0, sequenceMask),
	); err != nil {
		return err
	}
	attr := abi.QPAttr{
		State: abi.IBV_QPS_RTR, MTU: mtu, PeerQP: a.QP, RecvPSN: a.PSN & sequenceMask,
		ResponderDepth: a.ResponderDepth, RNRTimer: rnrDelayCode(a.RNRDelay),
		Path: abi.AHAttr{LID: a.LID, ServiceLevel: a.ServiceLevel, Port: q.port},
	}
	if a.GID != (ibv.GID{}) {
		path := &attr.Path
		path.IsGlobal, path.GID, path.GIDIndex = 1, a.GID, uint8(a.GIDIndex)
		path.HopLimit, path.TrafficClass = cmp.Or(a.HopLimit, 64), a.TrafficClass
	}
	return q.modify(&attr, abi.IBV_QP_STATE|abi.IBV_QP_AV|abi.IBV_QP_PATH_MTU|abi.IBV_QP_DEST_QPN|
		abi.IBV_QP_RQ_PSN|abi.IBV_QP_MAX_DEST_RD_ATOMIC|abi.IBV_QP_MIN_RNR_TIMER)
}

func (q *manualQP) ReadyToSend(a ibv.SendAttr) error {
	if err := errors.Join(check.Range("Retry", int(a.Retry), 0, 7), check.Range("RNRRetry", int(a.RNRRetry), 0, 7)); err != nil {
		return err
	}
	return q.modify(&abi.QPAttr{
		State: abi.IBV_QPS_RTS, SendPSN: a.PSN & sequenceMask, AckTimeout: ackTimeoutCode(a.AckTimeout),
		Retry: a.Retry, RNRRetry: a.RNRRetry, InitiatorDepth: a.InitiatorDepth,
	}, abi.IBV_QP_STATE|abi.IBV_QP_SQ_PSN|abi.IBV_QP_TIMEOUT|abi.IBV_QP_RETRY_CNT|
		abi.IBV_QP_RNR_RETRY|abi.IBV_QP_MAX_QP_RD_ATOMIC)
}
