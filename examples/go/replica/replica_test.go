package replica

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc"

	pb "sandbox-coordinator/examples/go/sidecarpb"
)

// sidecar plays the other end of the stream, with one activated session.
type sidecar struct {
	pb.UnimplementedSidecarServer
	t        *testing.T
	streams  chan pb.Sidecar_ServeServer
	stream   pb.Sidecar_ServeServer
	received []*pb.Request
	session  *Session
	result   chan error // what the handler returns
	served   chan error
	stop     func()
}

func (s *sidecar) Serve(stream pb.Sidecar_ServeServer) error {
	s.streams <- stream
	<-stream.Context().Done()
	return nil
}

func start(t *testing.T) *sidecar {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server, sessions := grpc.NewServer(), make(chan *Session)
	s := &sidecar{
		t: t, streams: make(chan pb.Sidecar_ServeServer), stop: server.Stop,
		result: make(chan error, 1), served: make(chan error, 1),
	}
	pb.RegisterSidecarServer(server, s)
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	go func() {
		s.served <- Serve(context.Background(), socket, func(ctx context.Context, session *Session) error {
			sessions <- session
			return <-s.result
		})
	}()
	s.stream = <-s.streams
	s.tell(time.Hour, &pb.Event{Kind: &pb.Event_Started{Started: &pb.Started{Terms: &pb.Terms{Revision: 1}}}})
	s.session = <-sessions
	s.wantPass(false)
	s.tell(time.Hour, &pb.Event{Kind: &pb.Event_Activated{Activated: &pb.Activated{}}})
	s.wantPass(true)
	return s
}

// tell sends events and then a deadline, and returns the requests that came before its answer.
func (s *sidecar) tell(left time.Duration, events ...*pb.Event) (before []*pb.Request) {
	for _, event := range events {
		event.Session = 1
	}
	events = append(events, &pb.Event{Kind: &pb.Event_Deadline{Deadline: &pb.Deadline{BootTimeNs: Now() + int64(left)}}})
	if err := s.stream.Send(&pb.Events{Events: events}); err != nil {
		s.t.Fatal(err)
	}
	for request := s.next(); request.GetAlive() == nil; request = s.next() {
		before = append(before, request)
	}
	return before
}

func (s *sidecar) next() (request *pb.Request) {
	for len(s.received) == 0 {
		batch, err := s.stream.Recv()
		if err != nil {
			s.t.Fatal(err)
		}
		s.received = batch.GetRequests()
	}
	request, s.received = s.received[0], s.received[1:]
	return request
}

func (s *sidecar) wantPass(want bool) {
	s.t.Helper()
	if _, err := s.session.Check(); (err == nil) != want || err != nil && !errors.Is(err, ErrFenced) {
		s.t.Errorf("Check gave %v, and should pass: %v", err, want)
	}
}

func TestCheckFollowsDeadline(t *testing.T) {
	s := start(t)
	s.tell(0)
	s.wantPass(false)
	s.tell(time.Hour)
	s.wantPass(true)
}

func TestCheckFailsUntilLatestRevisionIsAcknowledged(t *testing.T) {
	s := start(t)
	s.tell(time.Hour,
		&pb.Event{Kind: &pb.Event_Revised{Revised: &pb.Revised{Terms: &pb.Terms{Revision: 2}}}},
		&pb.Event{Kind: &pb.Event_Outdated{Outdated: &pb.Outdated{Revision: 3}}})
	s.session.Acknowledge(<-s.session.Revisions())
	s.wantPass(false)
	s.tell(time.Hour, &pb.Event{Kind: &pb.Event_Revised{Revised: &pb.Revised{Terms: &pb.Terms{Revision: 3}}}})
	s.session.Acknowledge(<-s.session.Revisions())
	s.wantPass(true)
}

func TestEndIsConfirmedWhileHandlerIsStuck(t *testing.T) {
	s := start(t)
	sent := s.tell(time.Hour, &pb.Event{Kind: &pb.Event_Ended{Ended: &pb.Ended{}}})
	if len(sent) != 1 || sent[0].GetStopped() == nil {
		t.Errorf("it sent %v", sent)
	}
	s.wantPass(false)
}

func TestMoveWaitsForWork(t *testing.T) {
	s := start(t)
	done := s.session.Busy()
	s.tell(time.Hour, &pb.Event{Kind: &pb.Event_Move{Move: &pb.Move{State: pb.Move_PLANNED}}})
	s.wantPass(true)
	done()
	s.wantPass(false)
	if sent := s.next(); sent.GetRelease().GetReason() != pb.Release_QUIET {
		t.Errorf("it sent %v", sent)
	}
}

func TestHandlersErrorIsReasonForRelease(t *testing.T) {
	s := start(t)
	s.result <- fmt.Errorf("loading: %w", &RejectedError{s.session.Info.GetTerms(), "\xff"})
	if sent := s.next(); sent.GetRelease().GetReason() != pb.Release_POLICY_REJECTED || sent.GetRelease().GetRevision() != 1 {
		t.Errorf("it sent %v", sent)
	}
	s.wantPass(false)
}

func TestLosingSidecarEndsEverySession(t *testing.T) {
	s := start(t)
	s.stop()
	if err := <-s.served; !Temporary(err) {
		t.Errorf("Serve returned %v", err)
	}
	s.wantPass(false)
}
